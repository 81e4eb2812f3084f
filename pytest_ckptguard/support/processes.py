"""Say how a process ended, and kill processes together with all that they started."""

import contextlib
import os
import re
import signal
import sys
from collections.abc import Collection


def _signals(names: str) -> set[int]:
    return {getattr(signal, f"SIG{name}") for name in names.split() if hasattr(signal, f"SIG{name}")}


_FAULTS = _signals("ILL TRAP ABRT BUS FPE SEGV SYS")
_DEADLY = _FAULTS | _signals("HUP INT QUIT KILL USR1 USR2 PIPE ALRM TERM XCPU XFSZ VTALRM PROF")
# `sys.exit(subprocess.call(...))` turns these into 256 less the signal, which a program may also exit with.
_PASSED_ON = _signals("ABRT BUS FPE KILL SEGV") if sys.platform != "win32" else set()
_WINDOWS_EXCEPTIONS = range(0x80000001, 0x80000005), range(0xC0000000, 0xD0000000)
_WINDOWS_ABORT = 3
SANITIZER_REPORT = re.compile(
    r"(ERROR|WARNING|SUMMARY): \w+Sanitizer: .*|^\S+:\d+:\d+: runtime error: .*", re.MULTILINE
)
# What the runtimes of Rust, Go, C++, C and Python, and a shell, print as a program dies. Its status may not show that.
_LAST_WORDS = re.compile(
    r"""thread\ '.*'\ (\(\d+\)\ )?(panicked\ at\ |has\ overflowed\ its\ stack).*
    | ^goroutine\ \d+\ .*\[running.*
    | terminate\ called\ (after|without)\ .* | libc\+\+abi:\ terminating.*
    | ^Assertion\ failed:\ .*,\ file\ .*,\ line\ \d+ | requested\ the\ Runtime\ to\ terminate\ it
    | :\ Assertion\ [`'].*'\ failed\.$
    | ^Fatal\ Python\ error:\ .* | died\ with\ <Signals\..* | BrokenProcessPool:\ .*
    | Segmentation\ fault | \(core\ dumped\) | (^|:\ +\d+\ )(Aborted|Killed|Bus\ error|Illegal\ instruction)(\ \ |$)""",
    re.MULTILINE | re.VERBOSE,
)


def describe_exit(code: int) -> str:
    """Put a return code into words that follow "the process"."""
    if code >= 0:
        return f"exited with code {code:#x}" if code > 255 else f"exited with code {code}"
    if -code not in signal.valid_signals():
        return f"was killed by signal {-code}"
    name = next((known.name for known in signal.Signals if known == -code), "unknown")
    return f"was killed by signal {-code} ({name}: {signal.strsignal(-code)})"


def describe_crash(code: int, output: str = "") -> str:
    """Put a return code into words if it, or the output, shows a crash. Return an empty text for an ordinary exit."""
    if code < 0 or is_fault(code):
        return describe_exit(code)
    if code - 128 in _DEADLY and sys.platform != "win32":
        return f"{describe_exit(code)}, as a shell does when its program {describe_exit(128 - code)}"
    if 256 - code in _PASSED_ON and not output:
        return f"{describe_exit(code)}, as a launcher does when its program {describe_exit(code - 256)}"
    last_words = (_LAST_WORDS.search(output) or SANITIZER_REPORT.search(output)) if code else None
    return f"panicked or aborted ({last_words[0].strip()[:200]}) and {describe_exit(code)}" if last_words else ""


def is_fault(code: int) -> bool:
    """Tell whether a return code shows a fault of the process itself, and not that another one stopped it."""
    return -code in _FAULTS or any(code in codes for codes in _WINDOWS_EXCEPTIONS)


def may_be_crash(code: int) -> bool:
    """Tell whether a return code is one that a crash and an ordinary exit share."""
    return 256 - code in _PASSED_ON or (code == _WINDOWS_ABORT and sys.platform == "win32")


def end_with_parent() -> None:
    """End this child of multiprocessing when its parent ends, even by SIGKILL. Use it as a pool's initializer."""
    import multiprocessing
    import threading

    def watch() -> None:
        parent = multiprocessing.parent_process()
        if parent:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def kill_marked(variable: str, value: str | None, leaders: Collection[int]) -> None:
    """Kill these processes, their descendants, and the orphans that inherited this environment variable."""
    import psutil

    doomed: list[psutil.Process] = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid in leaders or ((mark := process.environ().get(variable)) and value in (None, mark)):
                doomed += [process, *process.children(recursive=True)]
    for process in doomed:
        with contextlib.suppress(psutil.Error):
            process.kill()
    kill_groups(leaders)


def kill_groups(leaders: Collection[int]) -> None:
    """Kill the process group that each of these processes leads."""
    if sys.platform != "win32":
        for pid in leaders:
            with contextlib.suppress(OSError):
                os.killpg(pid, signal.SIGKILL)


def may_be_marked(variable: str) -> bool:
    """Tell whether a process may have this environment variable. Linux says so much sooner than psutil does."""
    from pytest_ckptguard.support.files import bytes_if_readable

    if sys.platform != "linux" or not os.path.exists("/proc/self/environ"):
        return True
    pids = filter(str.isdigit, os.listdir("/proc"))
    return any(variable.encode() in bytes_if_readable(f"/proc/{pid}/environ") for pid in pids)
