from hypothesis import given
from hypothesis import strategies as st

from tokenway.sharing.ledger import Entries, Entry, microseconds
from tokenway.sharing.mesh import Mesh
from tokenway.sharing.peers import Peers

NOW = microseconds()
STAMPS = st.integers(NOW, NOW + 3)
ENTRIES = st.builds(Entry, STAMPS, st.booleans(), api_key=st.sampled_from([None, "key"]))
CHANGES = st.builds(
    Entries, st.dictionaries(st.sampled_from("ab"), ENTRIES), st.tuples(STAMPS, st.booleans())
)


@given(st.lists(CHANGES, max_size=6), st.randoms())
def test_copies_agree_in_whatever_order_and_however_often_they_hear(changes, chance):
    def after(heard):
        ledger = Peers(Mesh("router/"), NOW).ledger
        for change in heard:
            ledger.write(change)
        return ledger.workers, ledger.paused

    assert after(changes) == after(chance.sample(changes * 2, 2 * len(changes)))
