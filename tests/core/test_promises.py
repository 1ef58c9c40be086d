"""The core's promises, for any history, any window and any sequence of things that a user does."""

import copy
import itertools
import re

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from chats import assistant, chinese, digit_log, image, schema, tool_round, user, words
from compactor.core.fallback import plain_fit
from compactor.core.messages import text_of
from compactor.core.notes import covering, gaps_in
from compactor.core.tokens import ESTIMATE
from compactor.core.view import make_view, ordered_cut
from compactor.recall.index import PassageIndex
from compactor.recall.search import recall_text
from compactor_tools.scripted.prompt import history_faults, prompt_tokens
from scenes import Session, scene_of

SOURCES = (words(12_000), chinese(9_000), digit_log(300))
sizes = st.sampled_from([1, 30, 300, 1_500, 6_000, 50_000])
texts = st.builds(lambda source, size: "." + source[:size], st.sampled_from(SOURCES), sizes)
pictures = st.builds(lambda text, n: [{"type": "text", "text": text}, *[image()] * n], texts, st.integers(1, 5))
arguments = st.builds(lambda size: f'{{"text": "{"ab " * (size // 9)}"}}', sizes)
rounds = st.builds(
    lambda results, given: tool_round(*results, arguments=given), st.lists(texts, min_size=1, max_size=4), arguments
)
commands = st.sampled_from(
    [[], [], [], [user("/pin Be brief."), assistant("Pinned.")], [user("/compact"), assistant("Done.")]]
)
open_turns = st.builds(
    lambda before, asked, done: [*before, user(asked), *itertools.chain(*done)],
    commands,
    texts | pictures,
    st.lists(rounds, max_size=4),
)
turns = st.builds(lambda turn, said: [*turn, assistant(said)], open_turns, texts)
histories = st.builds(lambda past, now: [*itertools.chain(*past), *now], st.lists(turns, max_size=7), open_turns)
windows = st.sampled_from([1_024, 2_048, 4_096, 8_000, 32_000]) | st.integers(1_024, 20_000)
valves = st.fixed_dictionaries(
    {},
    optional={
        "mode": st.just("manual"),
        "keep_first": st.sampled_from(["1", "3"]),
        "keep_recent": st.sampled_from(["0", "2k", "100%"]),
        "compact_at": st.sampled_from(["10%", "1M"]),
        "max_turns": st.sampled_from(["1", "4"]),
        "max_messages": st.just("5"),
        "grow_by": st.just("500"),
        "min_turns": st.just("9"),
        "min_gain": st.just("90%"),
        "protected_tools": st.just("read_*"),
        "tool_output_budget": st.just("500"),
        "enable_llm_summary": st.just("off"),
        "reserve_growth": st.sampled_from(["0", "90%"]),
        "max_tokens": st.sampled_from([100, 100_000]),
        "system": texts,
        "tools": st.builds(lambda count: [schema(f"tool_{n}") for n in range(count)], st.sampled_from([1, 60])),
    },
)


def assert_fits_and_is_valid(session):
    body = {"messages": session.sent, "tools": session.scene.tools(session.view.layout) or None}
    assert not list(history_faults(body))
    assert session.view.size <= session.scene.budget.ceiling
    assert len(prompt_tokens(body)) <= session.window - session.scene.budget.reply


@given(histories, windows, valves)
def test_any_request_fits_is_valid_and_is_the_same_when_made_twice(history, window, options):
    untouched = copy.deepcopy(history)
    session = Session(window, **options)
    first = session.request(history)
    assert_fits_and_is_valid(session)
    assert Session(window, **options).request(history) == first
    assert session.request(history) == first
    assert history == untouched


@given(histories, windows, valves)
def test_a_history_fits_at_every_step_as_it_grows(history, window, options):
    session = Session(window, **options)
    for end, (message, following) in enumerate(zip(history, [*history[1:], assistant("")], strict=True), start=1):
        if message["role"] != "assistant" and following["role"] == "assistant" and text_of(message)[0] != "/":
            session.request(history[:end])
            assert_fits_and_is_valid(session)


@given(histories, windows)
def test_tool_arguments_are_sent_whole_or_not_at_all(history, window):
    def arguments_in(messages):
        return {call["function"]["arguments"] for message in messages for call in message.get("tool_calls", [])}

    assert arguments_in(Session(window).request(history)) <= arguments_in(history)


@given(histories, windows)
def test_the_fallback_fits_and_is_valid(history, window):
    body = plain_fit({"messages": history}, window, "")
    assert not list(history_faults(body))
    assert len(prompt_tokens(body)) <= window


odd_values = st.recursive(
    st.none() | st.integers() | st.text(st.characters(), max_size=20) | st.sampled_from(["text", "\ud800", "\x00"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "text", "image_url", "url", "function", "id", "name"]), inner)
    ),
    max_leaves=8,
)
odd_messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool", "function", None])},
    optional=dict.fromkeys(["content", "tool_calls", "tool_call_id", "reasoning_details"], odd_values),
)


@given(st.lists(odd_messages | st.builds(user, texts), max_size=10))
def test_odd_shapes_get_through(messages):
    scene = scene_of(messages, 2_048)
    view = make_view(scene)
    recall_text(PassageIndex(), scene, view.layout, 200)
    assert sum(map(ESTIMATE.message, scene.messages(view.layout))) <= 2_048


class UserActions(RuleBasedStateMachine):
    """Every message has a unique mark, and every note lists the marks that its summariser saw."""

    def __init__(self):
        super().__init__()
        self.session, self.index = Session(4_096), PassageIndex()
        self.history, self.branches = [], []
        self.marks = itertools.count()
        self.recalled = ""

    def marked(self, tokens):
        mark = next(self.marks)
        return f"mark{mark}x {words(tokens, mark)}"

    @rule(asked=st.sampled_from([20, 400, 5_000]), read=st.sampled_from([0, 0, 900]), said=st.sampled_from([50, 600]))
    def send(self, asked, read, said):
        self.history.append(user(self.marked(asked)))
        self.history += tool_round(self.marked(read)) if read else []
        self.session.request(self.history)
        assert_fits_and_is_valid(self.session)
        self.history.append(assistant(self.marked(said)))

    @precondition(lambda self: self.history)
    @rule()
    def summarise(self):
        self.session.request([*self.history, user("Next")])
        self.write_notes(self.session.view.layout.cut)

    @precondition(lambda self: self.history)
    @rule(focus=st.sampled_from(["", "on ports"]))
    def compact(self, focus):
        self.history += [user(f"/compact {focus}"), assistant("Compacted.")]
        self.session.request([*self.history, user("Next")])
        scene = self.session.scene
        self.write_notes(ordered_cut(scene, scene.log.orders[-1]))

    def write_notes(self, cut):
        scene = self.session.scene
        for gap in gaps_in(covering(scene.notes, scene.log, cut), cut):
            seen = [entry.text[:12] for entry in scene.log.entries[: gap.stop]]
            self.session.note(gap.start, gap.stop, " ".join(seen))

    @rule()
    def pin(self):
        self.history += [user(f"/pin {self.marked(0)}"), assistant("Pinned.")]

    @precondition(lambda self: self.history)
    @rule(data=st.data())
    def edit(self, data):
        at = data.draw(st.sampled_from([at for at, message in enumerate(self.history) if message["content"]]))
        if not self.history[at]["content"].startswith("/"):
            self.history[at] = {**self.history[at], "content": self.marked(100)}

    @precondition(lambda self: self.history)
    @rule(data=st.data(), to_the_end=st.booleans())
    def delete_or_branch(self, data, to_the_end):
        starts = [at for at, message in enumerate(self.history) if message["role"] == "user"]
        start, stop = data.draw(st.sampled_from(list(itertools.pairwise([*starts, len(self.history)]))))
        self.branches.append(list(self.history))
        del self.history[start : None if to_the_end else stop]

    @precondition(lambda self: self.branches)
    @rule()
    def return_to_a_branch(self):
        self.history = self.branches.pop()

    @rule(window=st.sampled_from([2_048, 4_096, 16_000]))
    def switch_model(self, window):
        self.session.window = window

    @invariant()
    def nothing_stale_is_sent_and_nothing_readable_is_stored(self):
        stored, last_mark = self.session.state, next(self.marks)
        self.session.request([*self.history, user(" ".join(f"mark{n}x" for n in range(last_mark)[-12:]) + " ?")])
        self.session.state = stored
        scene = self.session.scene
        recalled = recall_text(self.index, scene, self.session.view.layout, 400)
        shown = "\n".join(map(text_of, self.session.sent)).rpartition(scene.log.entries[-1].text)[0] + recalled
        on_branch = set(re.findall(r"mark\d+x", " ".join(map(text_of, self.history))))
        assert set(re.findall(r"mark\d+x", shown)) <= on_branch
        assert not re.search(r"/compact|/pin |Compacted\.|Pinned\.", shown)
        assert not re.search(r"mark\d+x ", stored.model_dump_json())
        assert_fits_and_is_valid(self.session)


TestUserActions = UserActions.TestCase
TestUserActions.settings = settings(max_examples=settings.default.max_examples // 3, stateful_step_count=30)
