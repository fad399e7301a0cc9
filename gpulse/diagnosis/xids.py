"""What the driver's Xid numbers mean. Which side is at fault is our reading of NVIDIA's catalogue."""

from dataclasses import dataclass
from enum import StrEnum

_RESET = "Move work off the card and reset it with nvidia-smi -r, or reboot."
_VENDOR = f"{_RESET} If it comes back, run nvidia-bug-report.sh and ask the vendor to replace the part."
_DEBUG = "The card needs nothing. Restart the program, and if it recurs run it under compute-sanitizer."
_RESTART = "Restart the program. If other programs meet it on this card too, reset the card and have it tested."


class Side(StrEnum):
    HARDWARE = "hardware"  # firmware included
    APPLICATION = "application"
    UNCLEAR = "unclear"
    NOTICE = "notice"  # it follows another Xid, or needs nothing done


@dataclass(frozen=True)
class Xid:
    meaning: str
    action: str
    side: Side = Side.HARDWARE


HARDWARE = {
    48: Xid("a double-bit memory error", _VENDOR),
    54: Xid("no auxiliary power", "Power the machine off and check the card's power cables."),
    62: Xid("a halted microcontroller", _RESET),
    64: Xid("a failed row remap", _VENDOR),
    74: Xid("an NVLink error", _VENDOR),
    79: Xid(
        "it fell off the bus", "Reboot the machine. If it comes back, have its power, cooling and seating checked."
    ),
    94: Xid("a contained memory error", "Restart the engine, and reset the card when it is next idle."),
    95: Xid("an uncontained memory error", _RESET),
    109: Xid("a context switch that timed out", _RESET),
    119: Xid("its firmware processor stopped answering", _RESET),
    120: Xid("a firmware processor error", _RESET),
    136: Xid("failed link training", _RESET),
    140: Xid("an unrecovered memory error", _VENDOR),
    143: Xid("a failure to initialise", _VENDOR),
    **dict.fromkeys(range(144, 151), Xid("an NVLink error", _VENDOR)),
    158: Xid("a fatal timeout", _RESET),
    171: Xid("a double-bit memory error", _VENDOR),
    172: Xid("a double-bit memory error", _VENDOR),
}
# These count only when their line says that they are fatal.
NVLINK_5 = range(144, 151)
# A kernel of the application's went wrong.
APPLICATION = {
    13: Xid("an exception in a kernel, such as a bad address", _DEBUG, Side.APPLICATION),
    31: Xid("a page fault", _DEBUG, Side.APPLICATION),
    43: Xid("a program stopped after its own fault", _DEBUG, Side.APPLICATION),
    69: Xid("an illegal command", _DEBUG, Side.APPLICATION),
}
_OTHERS = {
    8: Xid("a stall", _RESTART, Side.UNCLEAR),
    32: Xid("a corrupt command stream", _RESTART, Side.UNCLEAR),
    45: Xid("clean-up after an earlier error or a killed program", "See the Xid before it, if any.", Side.NOTICE),
    63: Xid("a row remap was recorded", "It takes effect at the next reset.", Side.NOTICE),
    92: Xid("many corrected memory errors", "Watch the card, and have it tested if this goes on.", Side.UNCLEAR),
    154: Xid("the driver asks for a recovery action", "Do what its line in the kernel log names.", Side.NOTICE),
}
_UNLISTED = Xid("an error that gpulse does not know", "Look it up in NVIDIA's Xid catalogue.", Side.UNCLEAR)
# The process in such a line only made the call that timed out, and may be a monitor.
NAMES_ONLY_THE_CALLER = {119}


def explain(number: int, is_fatal: bool | None = None) -> Xid:
    """`is_fatal` is what its line in the kernel log says, if anything."""
    if number in NVLINK_5 and is_fatal is None:
        return Xid("an NVLink error", f"If the kernel log calls it fatal: {_VENDOR}", Side.UNCLEAR)
    if number in NVLINK_5 and not is_fatal:
        return Xid("an NVLink error that was not fatal", "Nothing needs doing.", Side.NOTICE)
    return HARDWARE.get(number) or APPLICATION.get(number) or _OTHERS.get(number, _UNLISTED)


def explain_sxid(is_fatal: bool | None) -> Xid:
    if not is_fatal:
        return Xid("an NVSwitch error that was not fatal", "Nothing needs doing.", Side.NOTICE)
    return Xid(
        "a fatal NVSwitch error",
        "Move work off the node, then reset all its GPUs and NVSwitches together, or reboot."
        " If it comes back, run nvidia-bug-report.sh and ask the vendor.",
    )
