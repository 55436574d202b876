"""A program that removes the embedded Ray if its driver is killed.

It leads the process group that Ray's processes join. Its arguments are the driver's process id and
Ray's temporary folder. It imports only the standard library, to start fast and stay small.
"""

import os
import shutil
import signal
import sys
import time


def main(driver: int, folder: str) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # a job's processes may all get these at once
        signal.signal(number, signal.SIG_IGN)
    while os.getppid() == driver:
        time.sleep(0.25)
    group = os.getpid()
    if os.fork():  # a leader cannot leave its group, but its child can
        os.wait()
        return
    os.setsid()
    os.killpg(group, signal.SIGKILL)
    for _ in range(4):  # a worker that is still ending may write one more log
        shutil.rmtree(folder, ignore_errors=True)
        time.sleep(0.25)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
