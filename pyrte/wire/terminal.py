"""The launcher's terminal: its size, and the turns that debuggers take at it."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from pyrte.wire.protocol import message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pyrte.wire.protocol import Fds
    from pyrte.wire.records import FromDebugger, Greeting, Stop, TerminalSize, ToDaemon, ToDebugger, ToRoot


@message
def terminal_resized(size: TerminalSize) -> ToDaemon:
    """The ranks' pseudo-terminals follow."""


# Between a debugger and its node's daemon, on a connection that lasts for one stop
@message
def debugger_stopped(jobid: int, vpid: int, input_inode: int | None) -> Greeting:
    """Answered by `use_terminal` or `no_terminal`. The inode is None if the process's input is /dev/null."""


@message
def use_terminal(label: str, fds: Fds) -> ToDebugger:
    """It is this debugger's turn. The descriptor is a pseudo-terminal that stands for the launcher's."""


@message
def no_terminal(label: str, advice: str) -> ToDebugger:
    """The debugger must read its own input. `advice` is for the user if there is none, and empty for a rank's child."""


@message
def debugger_resumes(stepping: bool) -> FromDebugger:
    """The daemon closes the connection once it has passed on all that the debugger wrote."""


# Between that daemon and the root
@message
def turn_wanted(stop: Stop, who: int, label: str, has_input: bool) -> ToRoot:
    """`who` is the rank's process name. With `has_input`, the debugger has the job's input."""


@message
def turn_begins(number: int, size: TerminalSize) -> ToDaemon:
    """The number is the second field of the `Stop`."""


@message
def turn_refused(number: int) -> ToDaemon:
    """The launcher has no terminal, or the debugger has input that does not come from it."""


@message
def keys_typed(number: int, keys: bytes) -> ToDaemon:
    """For the debugger whose turn it is."""


@message
def keys_unread(keys: bytes) -> ToRoot:
    """What was typed ahead, and is now for the next prompt."""


@message
def prompt_output(stop: Stop, data: bytes) -> ToRoot:
    """Answered by `prompt_output_written`."""


@message
def prompt_output_written(number: int) -> ToDaemon:
    """The daemon may read more of that debugger's output."""


@message
def turn_over(stop: Stop, stepping: bool) -> ToRoot:
    """Also for a debugger that went away while it waited for its turn."""
