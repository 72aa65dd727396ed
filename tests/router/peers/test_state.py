from hypothesis import given
from hypothesis import strategies as st

from tokenway.peers import Peers
from tokenway.peers.bus import MessageBus
from tokenway.peers.messages import StateUpdate, WorkerEntry, microseconds

NOW = microseconds()
STAMPS = st.integers(NOW, NOW + 3)
ENTRIES = st.builds(WorkerEntry, STAMPS, st.booleans(), api_key=st.sampled_from([None, "key"]))
CHANGES = st.builds(
    StateUpdate, st.dictionaries(st.sampled_from("ab"), ENTRIES), st.tuples(STAMPS, st.booleans())
)


@given(st.lists(CHANGES, max_size=6), st.randoms())
def test_copies_agree_in_whatever_order_and_however_often_they_hear(changes, chance):
    def after(heard):
        state = Peers(MessageBus("router/"), NOW).state
        for change in heard:
            state.write(change)
        return state.workers, state.paused

    assert after(changes) == after(chance.sample(changes * 2, 2 * len(changes)))
