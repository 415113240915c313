"""Prints results a row at a time, beside their marks."""

# An H100's marks, as (must reach, aim): against torch._scaled_mm, and against decoding in bfloat16.
FEW_ROWS, MANY_ROWS, DECODING = (1.0, 1.15), (0.9, 1.0), (1.4, 1.8)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(title: str, *names: str) -> None:
    print(f"\n{title}\n")
    print_row(*names)
    print_row("---", *["--:"] * (len(names) - 1))


def judged(ratio: float, marks: tuple[float, float]) -> str:
    must, aim = marks
    verdict = f"MISSES {must}x" if ratio < must else f"reaches {must}x" if ratio < aim else f"reaches the aim, {aim}x"
    return f"{ratio:.2f}x ({verdict})"
