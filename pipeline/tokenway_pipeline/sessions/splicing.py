"""Makes a turn's prompt: a recorded trajectory and a bridge, or else the whole chat afresh."""

from array import array

from tokenway_pipeline.base.records import Record, replace
from tokenway_pipeline.model import Model
from tokenway_pipeline.model.packed_ids import PackedIds
from tokenway_pipeline.preparation.audit import Audit
from tokenway_pipeline.preparation.conversation import Conversation
from tokenway_pipeline.preparation.pools import Target
from tokenway_pipeline.preparation.prompts import Prompt, PromptTooLongError, check_ids, read_prompt
from tokenway_pipeline.preparation.rendering import render_within_context
from tokenway_pipeline.preparation.tools import Offer
from tokenway_pipeline.sessions.bridge import NoBridgeError, find_bridge
from tokenway_pipeline.sessions.echoes import History, digest_of
from tokenway_pipeline.sessions.records import Reason, Root, Setup, Turn
from tokenway_pipeline.sessions.tree import Session, tokens_of


class Place(Record):
    """Where in its session's tree a turn will be. It has a parent or is a root."""

    history: History
    setup: Setup
    parent: Turn | None = None
    root: Root | None = None
    kept: int = 0  # how many tokens of the parent's trajectory the prompt begins with

    @property
    def first_row(self) -> int:
        """A turn's last token is read by the model only in the next turn."""
        return self.parent.end - 1 if self.parent else 0


def make_prompt(
    session: Session, chat: Conversation, offer: Offer, target: Target, audit: Audit
) -> tuple[Prompt, Place]:
    model = target.model
    history = History(chat.messages, is_prefilled=chat.continue_final_message)
    settings = (chat.chat_template_kwargs, chat.reasoning_effort, chat.add_special_tokens)
    setup = Setup(
        model=target.pool.name,
        lora=target.loras[0] if target.loras else None,
        tools=digest_of(chat.tools if offer.tools else []),
        settings=digest_of(settings),
    )
    served = None
    if not session.header.keep_reasoning:
        served = render_within_context(chat, offer, model, audit)
    if (parent := history.last_turn(session)) is None:
        root = history.why_unknown(session)
    else:
        try:
            _check_setup(parent.setup, setup)
            output, position = array("I", parent.output), history.echoes[-1].position
            bridge = find_bridge(chat, offer, position, parent.said.calls, output, model, audit)
            kept = parent.end - bridge.replaces_stop
            ids = tokens_of(session.path(parent))
            ids[kept:] = bridge.ids
            if served is not None:
                _check_as_served(ids, served, model)
        except NoBridgeError as error:
            root = replace(error.root, follows=parent.id)
        else:
            check_ids(bridge.ids, "messages", model)
            if len(ids) > model.max_prompt_length:
                raise PromptTooLongError("messages", f"{len(ids)} tokens", model)
            return Prompt(ids, bridge.text), Place(history, setup, parent, kept=kept)
    twins = session.by_request.get(history.asked, ())
    if any(twin.root and twin.setup == setup for twin in twins):
        root = Root(Reason.RETRY, follows=root.follows)
    text = served or render_within_context(chat, offer, model, audit)
    prompt = read_prompt(text, "messages", model, add_special_tokens=chat.add_special_tokens)
    return prompt, Place(history, setup, root=root)


def _check_setup(was: Setup, now: Setup) -> None:
    if (was.model, was.lora) != (now.model, now.lora):
        raise NoBridgeError("", Reason.MODEL_CHANGED)
    if was.tools != now.tools:
        raise NoBridgeError("", Reason.TOOLS_CHANGED)
    if was.settings != now.settings:
        raise NoBridgeError("", Reason.SETTINGS_CHANGED)


def _check_as_served(ids: PackedIds, served: str, model: Model) -> None:
    """Only the model's own spacing may set a trajectory apart from the prompt in serving."""
    spliced = model.tokenizer.decode(ids, skip_special_tokens=False)
    if "".join(spliced.split()) != "".join(served.split()):
        detail = "outside a session, the earlier turns would not be shown as they were sampled"
        raise NoBridgeError(detail, Reason.REWRITTEN)
