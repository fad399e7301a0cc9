import socket

from gpulse.cli.serve import listen


def test_a_small_answer_is_not_held_back_for_the_receipt_of_the_last():
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        accepted, _ = listener.accept()
        with accepted:
            assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
