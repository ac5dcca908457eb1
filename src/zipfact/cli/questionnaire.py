"""The commands for a fit of nnm: tags and ask."""

import sys
from typing import Annotated, Any

from click import IntRange

import zipfact as zf
from zipfact.cli import options as o
from zipfact.cli.flags import Option
from zipfact.cli.inputs import load_fit
from zipfact.cli.output import print_json, write_rows
from zipfact.cli.pictures import Plot, require_plot, write_plot

Epsilon = Annotated[float | None, Option(help="How loosely one tag includes another, from 0 to 1.  [default: 1/3]")]
MaxTags = Annotated[int | None, Option(help="Keep this many tags, those on the most items.  [default: 50]")]

_NO_ANSWER = ("", "none", "skip", "-")


def tags(
    saved: o.Saved,
    epsilon: Epsilon = None,
    max_tags: MaxTags = None,
    n: Annotated[int, Option("-n", help="Tags and items to describe each type by.")] = 3,
    plot: Plot = None,
    as_json: o.AsJson = False,
) -> None:
    """Print the hierarchy of tags in a fit of nnm, and what each type of user likes."""
    from zipfact.counts.ids import printable

    require_plot(plot, saved)
    fitted = load_fit(saved, plot)
    hierarchy = zf.tag_hierarchy(fitted, **o.given(epsilon=epsilon, max_tags=max_tags))
    types = zf.describe_types(fitted, n=n)
    write_plot(hierarchy, plot)
    if as_json:
        print_json({**hierarchy.to_dict(), "types": types.reset_index().to_dict("records")})
        return
    print(f"Each tag includes those below it (epsilon {hierarchy.epsilon:.3g})\n\n{hierarchy}")
    for number, row in types.iterrows():
        print(f"\nType {number}: {row['share']:.0%} of the average user, mean answer {row['mean_answer']:.2f}")
        for name in ("tags", "items"):
            print(f"  {name:<5}  {'; '.join(map(printable, row[name])) or '-'}")


def ask(
    saved: o.Saved,
    by: Annotated[
        str, Option(help="information asks for ratings of telling items; hierarchy walks down the tags.")
    ] = "information",
    questions: Annotated[int, Option(help="The most to ask.")] = 5,
    answer: Annotated[list[str] | None, Option(help="Give the next answer here instead of typing it.")] = None,
    n: Annotated[int, Option("-n", type=IntRange(1), help="Items to recommend.")] = 10,
    rank_by: Annotated[
        str, Option(help="likes, or taste for the chance of a like however little known the item is.")
    ] = "likes",
    epsilon: Epsilon = None,
    max_tags: MaxTags = None,
    as_json: o.AsJson = False,
) -> None:
    """Ask a new user a few questions, then print recommendations as CSV: rank, item, score."""
    options = o.given(epsilon=epsilon, max_tags=max_tags)
    if options and by == "information":
        raise zf.InputError("--epsilon and --max-tags are for --by hierarchy. Add that, or leave them out.")
    questionnaire = zf.Questionnaire(zf.load(saved), **o.given(questions=questions, by=by), **options)
    questionnaire.recommend(by=rank_by)  # a mistake here should not wait until every answer is typed
    for reply in answer or ():
        if questionnaire.question is None:
            raise zf.InputError(f"There are {len(answer or ())} answers for {len(questionnaire.answers)} questions.")
        _show(questionnaire.question, reply)
        _take(questionnaire, reply)
    while not answer and questionnaire.question is not None:
        _show(questionnaire.question)
        if not (reply := sys.stdin.readline()):
            print(file=sys.stderr)
            break
        try:
            _take(questionnaire, reply)
        except zf.InputError as error:
            # A person can try again. In a pipe, every later line would answer the wrong question.
            if not sys.stdin.isatty():
                raise
            print(error, file=sys.stderr)
    best = questionnaire.recommend(n=n, by=rank_by)
    if as_json:
        asked = [{"question": q.text, "about": q.about, "answer": given} for q, given in questionnaire.answers]
        rows = best.astype(object).where(best.notna(), None).to_dict("records")
        print_json({"answers": asked, "mixture": questionnaire.mixture.tolist(), "recommendations": rows})
    else:
        write_rows(best, "recommendations", False, None)


def _show(question: "zf.Question", reply: str | None = None) -> None:
    """On standard error, so that the recommendations can be piped."""
    from zipfact.counts.ids import printable

    lines = [question.text, *(f"  {key}  {tag}" for key, tag in _menu(question).items())]
    lines.append(f"{_hint(question)}: {reply or ''}")
    print("", *map(printable, lines), sep="\n", end="" if reply is None else "\n", file=sys.stderr, flush=True)


def _menu(question: "zf.Question") -> dict[str, Any]:
    """A number for each tag on offer, passing over any number that is itself a tag."""
    if question.kind != "choice":
        return {}
    free = (str(number) for number in range(1, 2 * len(question.options) + 1) if str(number) not in question.options)
    return dict(zip(free, question.options, strict=False))


def _hint(question: "zf.Question") -> str:
    if question.kind == "rating":
        scale = "Yes, no" if len(question.options) == 2 else ", ".join(f"{option:g}" for option in question.options)
        return f"{scale}, or Enter if you don't know it"
    return "Yes or no" if question.kind == "yes-no" else "A number or a name, or Enter for none"


def _take(questionnaire: "zf.Questionnaire", reply: str) -> None:
    question, text = questionnaire.question, reply.strip().removeprefix("\ufeff")
    assert question is not None
    if question.kind == "choice":
        text = _menu(question).get(text, text)
    else:
        text = {"y": "yes", "n": "no"}.get(text.lower(), text.replace(",", "."))
    try:
        questionnaire.answer(text)
    except zf.InputError:
        if text.lower() not in _NO_ANSWER:
            raise zf.InputError(f"{reply.strip()!r} is not one of the answers. {_hint(question)}.") from None
        questionnaire.answer(None)
