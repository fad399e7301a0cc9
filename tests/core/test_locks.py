from concurrent.futures import ThreadPoolExecutor

from django.db import connection

from gpulse.core.db.locks import exclusive


def is_free_for_another(name):
    def attempt():
        with exclusive(name) as held:
            pass
        connection.close()
        return held

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(attempt).result()


def test_a_lock_keeps_others_out_until_it_is_let_go(transactional_db):
    with exclusive("job") as held:
        assert (held, is_free_for_another("job"), is_free_for_another("another job")) == (True, False, True)
    assert is_free_for_another("job")
