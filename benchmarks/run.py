"""Run the benchmarks, and write their figures into the docs. Use it through scripts/benchmark."""

import argparse
import contextlib
import multiprocessing
import os
import resource
import signal
import sys
import time

import measuring
import report
from sections import SECTIONS, TIMED

SECONDS_FOR_A_SECTION = 900


def measure_section(name):
    os.setpgrp()
    started = time.monotonic()
    with measuring.session():
        text = "\n\n".join(SECTIONS[name]())
    print(f"## {name} ({time.monotonic() - started:.0f} s)\n\n{text}\n", flush=True)
    report.publish(name, text)


def run_section(name):
    """Whether it ran. It has a server and processes of its own, so a crash or a hang costs no other."""
    section = multiprocessing.get_context("fork").Process(target=measure_section, args=(name,), name=name)
    section.start()
    try:
        section.join(SECONDS_FOR_A_SECTION)
    finally:
        with contextlib.suppress(ProcessLookupError):
            if section.exitcode != 0:
                os.killpg(section.pid, signal.SIGKILL)
    if section.exitcode != 0:
        report.withdraw(name, f"`scripts/benchmark {name}` failed")
    return section.exitcode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of {', '.join(SECTIONS)}, or all; unless given, {', '.join(TIMED)}"
    )
    parser.add_argument("--tiny", action="store_true", help="a smoke run, with no peers, that writes nothing")
    options = parser.parse_args()
    names = list(SECTIONS) if options.sections == ["all"] else options.sections or TIMED
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    measuring.tiny = report.dry = options.tiny
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    failed = [name for name in names if not run_section(name)]
    report.copy_to_readme("crashes")
    if failed:
        sys.exit(f"Some sections failed. To run them again: scripts/benchmark {' '.join(failed)}")


if __name__ == "__main__":
    main()
