from django.utils import timezone

from gpulse.alerts.receivers.service import save_receiver
from gpulse.alerts.receivers.spec import ReceiverSpec
from gpulse.server.doctor.progress import check_receivers


def test_doctor_and_the_receivers_page_say_so_until_there_is_a_heartbeat(as_role):
    admin = as_role("admin")

    def is_said():
        by_doctor = " ".join(line.detail for line in check_receivers(timezone.now()))
        return ["is no heartbeat receiver" in text for text in (by_doctor, admin.get("/receivers").text)]

    assert is_said() == [True, True]
    save_receiver(ReceiverSpec(name="ops", webhook="http://127.0.0.1:9/hook"))
    assert is_said() == [True, True]
    save_receiver(ReceiverSpec(name="dead-man", heartbeat="http://127.0.0.1:9/ping"))
    assert is_said() == [False, False]
