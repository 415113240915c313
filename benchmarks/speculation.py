"""Decode speed with n-gram speculation and without, on answers that quote their prompt and on free text."""

import argparse
import statistics
import sys
import tempfile
import time
from dataclasses import replace

from quantize import quantize
from serve import LLM, SamplingParams

from .harness import machine, print_table

# The prompts are model-written.
_CODE = """def summarise(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        customer = order["customer"].strip().lower()
        price = order["quantity"] * order["unit_price"]
        if order.get("coupon"):
            price = price * (1 - order["coupon"]["rate"])
        totals[customer] = totals.get(customer, 0) + price
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for customer, total in ranked:
        print(f"{customer:<20} {total:>10.2f}")
    return ranked"""
_DOCUMENT = """Section 1. Members may borrow up to eight books at a time, for three weeks each.

Section 2. A book that is returned late costs twenty cents a day, up to the price of a new copy. The fee is waived for \
children under twelve and for members who were in hospital. A member who owes more than ten dollars cannot borrow \
until the debt is paid at the front desk. Lost cards are replaced once a year without charge, and after that \
for two dollars. Damaged books must be shown to a librarian, who decides whether they can be repaired or \
must be replaced.

Section 3. The reading room is open from nine to five on weekdays."""
_TOPICS = ("a lighthouse keeper", "a lost dog", "a winter market", "a first day at sea")
_STORIES = [f"Write a {form} about {topic}." for form in ("story", "letter", "poem", "speech") for topic in _TOPICS]

_GREEDY = SamplingParams(temperature=0, max_tokens=160)
_SAMPLED = SamplingParams(temperature=0.8, top_p=0.9, max_tokens=128, ignore_eos=True)
CASES = {  # the prompts, their params, and the least speed-up
    "editing code": (
        [f"Rename the function to report, and give the whole code.\n\n```python\n{_CODE}\n```"],
        _GREEDY,
        2.5,
    ),
    "extracting from a document": ([f"{_DOCUMENT}\n\nCopy the text of Section 2, word for word."], _GREEDY, 2.5),
    "free text, sampled": (_STORIES[:1], _SAMPLED, 0.97),
    "free text, greedy": (["Explain how vaccines work."], replace(_GREEDY, max_tokens=128), 0.97),
    "16 streams of free text": (_STORIES, replace(_SAMPLED, max_tokens=48), 0.97),
}


def answer(llm: LLM, prompts: list[str], params: SamplingParams) -> tuple[float, list[list[int]]]:
    """Tokens per second once the prompts are cached, and the tokens."""
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    llm.chat(chats, replace(params, max_tokens=1), use_tqdm=False)
    started = time.perf_counter()
    tokens = [result.outputs[0].token_ids for result in llm.chat(chats, params, use_tqdm=False)]
    return sum(map(len, tokens)) / (time.perf_counter() - started), tokens


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=CASES, default=[*CASES], metavar="CASE", help=f"of {[*CASES]}")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        llm = LLM(quantize(args.model, f"{scratch}/out", verify=False), speculative_config={"method": "ngram"})
    engine, speculator = llm._engine, llm._engine.speculator  # one engine, so that both ways read the same memory
    assert speculator, "this model cannot speculate"

    rows, missed = [], False
    for name in args.only:
        prompts, params, least = CASES[name]
        rates, speculator.guessed, speculator.accepted = [], 0, 0
        for seed in range(args.rounds + 1):
            runs = {}
            for on in (seed % 2, 1 - seed % 2):
                engine.speculator = speculator if on else None
                runs[on] = answer(llm, prompts, replace(params, seed=seed))
            assert runs[0][1] == runs[1][1], f"{name}: speculation changed the answer"
            rates += [(runs[0][0], runs[1][0])] if seed else []  # the first round records the steps
        plain, guessing = map(statistics.median, zip(*rates, strict=True))
        gain = statistics.median(on / off for off, on in rates)
        right = f"{speculator.accepted / speculator.guessed:.0%}" if speculator.guessed else "none made"
        rows.append([name, f"{plain:.1f}", f"{guessing:.1f}", f"{gain:.2f}x", right])
        missed |= gain < least
    print(f"{args.model} on {machine()}; tokens per second, the median of {args.rounds} rounds\n")
    print_table(["", "without", "with", "speed-up", "guesses that were right"], rows)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
