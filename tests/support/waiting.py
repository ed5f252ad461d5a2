import time


def wait_for(condition, timeout_seconds=120):
    """Returns the first true result of `condition()`. The timeout is generous, for a busy machine."""
    deadline = time.monotonic() + timeout_seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout_seconds} s"
        time.sleep(0.02)
    return outcome
