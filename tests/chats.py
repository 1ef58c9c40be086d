"""Chat text for tests. Turn n is marked [qn] and [an], so that a request shows which turns it holds."""

import random
import re

from compactor_tools.sample import ASSISTANT_LINES, USER_LINES, prose


def words(tokens, seed=0):
    return prose(random.Random(seed), ASSISTANT_LINES, tokens)


def question(number, tokens=60):
    return f"[q{number}] {prose(random.Random(number), USER_LINES, tokens)}"


def answer(number, tokens=300):
    return f"[a{number}] {words(tokens, number)}"


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def turns(count, *, start=1, tokens=300):
    numbers = range(start, start + count)
    return [message for n in numbers for message in (user(question(n)), assistant(answer(n, tokens)))]


def tool_round(*results, name="read_file", arguments="{}", first_id=0):
    ids = [f"call_{first_id + offset}" for offset in range(len(results))]
    calls = [{"id": own, "type": "function", "function": {"name": name, "arguments": arguments}} for own in ids]
    outputs = [{"role": "tool", "tool_call_id": own, "content": text} for own, text in zip(ids, results, strict=True)]
    return [assistant("", tool_calls=calls), *outputs]


def image(size=200, fill="A"):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{fill * size}"}}


def schema(name, tokens=100):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": words(tokens), "parameters": parameters}}


def answers_in(text):
    return sorted({int(number) for number in re.findall(r"\[a(\d+)\]", text)})


def chinese(chars, seed=0):
    sentences = [
        "我们下周要把订单系统迁移到新的机房。",
        "请检查缓存是否已经过期。",
        "客户反馈结算页面加载很慢。",
        "这个问题需要尽快修复。",
    ]
    rng = random.Random(seed)
    return "".join(rng.choice(sentences) for _ in range(chars // 14))


def digit_log(lines, seed=0):
    rng = random.Random(seed)
    return "\n".join(f"{rng.getrandbits(40)} {rng.getrandbits(128):x} {rng.random()}" for _ in range(lines))
