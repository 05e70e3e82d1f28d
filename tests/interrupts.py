"""Ctrl-C at a chosen line of gradwire's own code, on the calling thread."""

import os
import sys

import gradwire as gw

_PACKAGE = os.path.dirname(gw.__file__) + os.sep


def interrupted(call, line):
    """Runs `call()`, raising KeyboardInterrupt before its `line`-th line in gradwire, from 0.

    Gives whether the call was interrupted; if it has fewer lines, it runs to its end. So a loop
    over `itertools.count()` until this is false tries every line.
    """
    left = line

    def on_line(frame, event, _):
        nonlocal left
        if event == "line":
            left -= 1
            if left == -1:
                raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        if not frame.f_code.co_filename.startswith(_PACKAGE):
            return None
        # Python swallows what a finalizer raises, and the garbage collector decides when one runs.
        while frame and frame.f_code.co_name != "__del__":
            frame = frame.f_back
        return None if frame else on_line

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        call()
    except KeyboardInterrupt:
        if left >= 0:
            raise
        return True
    finally:
        sys.settrace(before)
    assert left >= 0, "the call swallowed a KeyboardInterrupt"
    return False
