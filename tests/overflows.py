"""Providers' overflow errors, as templates for a limit and a request's size."""

MCL = "This model's maximum context length is {limit} tokens."
STATED = {
    "openai": f"{MCL} However, your messages resulted in {{size}} tokens.",
    "openai-configured": "Input tokens exceed the configured limit of {limit} tokens. Your messages resulted in {size}.",
    "anthropic": "prompt is too long: {size} tokens > {limit} maximum",
    "anthropic-old": "input length and `max_tokens` exceed context limit: {size} + 1000 > {limit}, decrease input length",
    "gemini": "The input token count ({size}) exceeds the maximum number of tokens allowed ({limit}).",
    "openrouter": "This endpoint's maximum context length is {limit} tokens. However, you requested about {size} tokens",
    "vllm": f"{MCL} However, your prompt contains at least {{size}} input tokens.",
    "sglang": "Input length ({size} tokens) exceeds the maximum allowed length ({limit} tokens).",
    "sglang-total": "Requested token count exceeds the model's maximum context length of {limit} tokens. A total of {size}",
    "sglang-old": "The input ({size} tokens) is longer than the model's context length ({limit} tokens).",
    "lm-studio": "Trying to keep the first {size} tokens, but the model is loaded with context length of only {limit} tokens",
    "lm-studio-keep": "Cannot truncate prompt with n_keep ({size}) >= n_ctx ({limit})",
    "litellm": f"litellm.ContextWindowExceededError: OpenAIException - {MCL}",
    "groq-plan": "Request too large for model `x` on tokens per minute (TPM): Limit {limit}, Requested {size}",
    "mistral": "Prompt contains {size} tokens, too large for model with {limit} maximum context length",
    "deepseek": f"{MCL} However, you requested {{size}} tokens ({{size}} in the messages, 0 in the completion).",
    "together": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= {limit}. Given: {size}",
    "xai": "This model's maximum prompt length is {limit} but the request contains {size} tokens.",
    "llama.cpp": "request ({size} tokens) exceeds the available context size ({limit} tokens), try increasing it",
}
UNSTATED = {
    "openai-responses": "Your input exceeds the context window of this model.",
    "groq": "Please reduce the length of the messages or completion.",
    "bedrock": "An error occurred (ValidationException): Input is too long for requested model.",
}
