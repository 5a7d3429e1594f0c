"""Checks your engine stage by stage and says what to do next, or runs one of the labs on it."""

import argparse
import io
import os
import sys
import textwrap
from pathlib import Path

import torch

from course import labs, solution, upgrade, working_copy
from course.labs.bench import Bench, Refused
from course.report import explain, problem
from course.stages import STAGES, Stage

MY_ENGINE = Path("my_engine.py")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m course", description=__doc__)
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument("--stage", type=int, choices=range(1, len(STAGES) + 1), help="Skip to this stage.")
    goal.add_argument("--lab", choices=labs.LABS, help="Measure this stage on a real model, or run the final race.")
    goal.add_argument("--upgrade", action="store_true", help="Bring a file from the ten-stage course up to date.")
    parser.add_argument("--values", nargs="+", default=[], help="Values of the lab's setting, in place of its own.")
    parser.add_argument("--model", help=f"The lab's model: a small Llama (default: {solution.MODEL}).")
    parser.add_argument("--file", type=Path, default=MY_ENGINE, help="Your engine (default: %(default)s).")
    options = parser.parse_args(arguments)
    if (options.values or options.model) and not options.lab:
        parser.error("Values and a model are for a lab. Say which lab too.")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    torch.set_num_threads(1)  # One core stands for one device.
    try:
        return check_and_run(options, options.file)
    except Refused as error:
        print(error)
        return 1


def check_and_run(options: argparse.Namespace, path: Path) -> int:
    values = labs.LABS[options.lab].parse(options.values) if options.lab else []
    if working_copy.create(path):
        print(f"Made {path}. It is yours to edit, and checking never writes to it.\n")
    try:
        module = working_copy.load(path)
    except Exception as error:
        print(f"{path} does not load:\n{explain(error, path)}")
        return 1

    outdated = upgrade.is_outdated(module)
    if options.upgrade:
        print(f"{upgrade.run(path)}\nGo on: {command(path)}" if outdated else f"{path} is up to date.")
        return 0
    if outdated:
        print(upgrade.NEWS.format(path=path, command=command(path, "upgrade")))

    is_race = options.lab == "race"  # It has to be earned, so the solution does not stand in.
    lab_stage = int(options.lab) if options.lab and not is_race else None
    last_to_borrow, borrowed = lab_stage or (options.stage or 1) - 1, []
    for stage in STAGES[: lab_stage or options.stage]:
        if outdated and stage.number >= upgrade.FIRST_NEW_STAGE:
            print(f"{heading(stage)} is not in your file yet. Add it: {command(path, 'upgrade')}")
            return 1 if options.lab else 0
        wrong = problem(module, stage, path)
        if wrong and stage.number <= last_to_borrow:
            working_copy.borrow(module, stage)
            borrowed.append(stage)
            if wrong := problem(module, stage, path):
                print(f"Stage {stage.number} fails even with the solution's functions. Did the given code change?")
                print(f"{wrong}\nTo compare, get a fresh copy: python -m course --file fresh.py")
                return 1
            print(f"{heading(stage)} skipped: the solution stands in")
        elif wrong:
            print_next(stage, wrong, path, again=command(path, "stage", options.stage and stage.number))
            if is_race:
                raise Refused("\nThe race is for a finished engine. Come back when every stage passes.")
            return 0  # Work that is left to do is no error.
        else:
            print(f"{heading(stage)} passes")

    print()
    if options.lab:
        labs.run(options.lab, Bench(module, path, borrowed, options.model or solution.MODEL), values)
        print(f"What explains the gaps: docs/guide/{STAGES[lab_stage - 1].chapter if lab_stage else 'race.md'}")
        return 0
    last = options.stage or len(STAGES)
    print(f"Measure stage {last}: {command(path, 'lab', last)}")
    if last < len(STAGES):
        print(f"Go on: {command(path, 'stage', last + 1)}")
    elif not borrowed:
        print(f'Your engine is finished. Run it: python {path} "The capital of France is" --tp 2')
        print(f"Race it against transformers and minidist: {command(path, 'lab', 'race')}")
    return 0


def command(path: Path, option: str = "", value: object = None) -> str:
    """A command for the learner to type. Only one who came by way of make is sure to have make."""
    if "MAKELEVEL" in os.environ and path == MY_ENGINE:
        return "make course" + (" UPGRADE=1" if option == "upgrade" else f" {option.upper()}={value}" if value else "")
    flag = " --upgrade" if option == "upgrade" else f" --{option} {value}" if value else ""
    return f"python -m course{flag}" + (f' --file "{path}"' if path != MY_ENGINE else "")


def heading(stage: Stage) -> str:
    return f"Stage {stage.number:2}  {stage.title:26}"


def print_next(stage: Stage, wrong: str, path: Path, again: str) -> None:
    found = working_copy.functions(path.read_text(encoding="utf-8-sig"))
    places = [
        f"{name} (line {found[name].lineno})" if name in found else f"{name} (missing)" for name in stage.functions
    ]
    print(f"{heading(stage)} is next\n\n{textwrap.indent(wrong, '    ')}\n")
    print(f"Read:   docs/guide/{stage.chapter}")
    print(f"Write:  in {path}, {', '.join(places)}")
    print(f"Check:  {again}")
    if stage.number > 1:
        print(f"Measure stage {stage.number - 1}: {command(path, 'lab', stage.number - 1)}")
    if stage.number < len(STAGES):
        print(f"Or skip this one: {command(path, 'stage', stage.number + 1)}")


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A pipe on Windows would have the code page.
    sys.exit(main())
