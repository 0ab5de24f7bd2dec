"""Record SciPy's tests and intervals on random Dice scores, for libs/scoring/tests."""

import json
from pathlib import Path

import numpy as np
from scipy import stats

OUT = Path(__file__).resolve().parents[2] / "libs" / "scoring" / "tests" / "scipy.json"


def record(first: np.ndarray, second: np.ndarray) -> dict[str, object]:
    return {
        "first": first.tolist(),
        "second": second.tolist(),
        "sd": first.std(ddof=1),
        "interval": stats.ttest_1samp(first, 0).confidence_interval(),
        "difference_interval": stats.ttest_rel(first, second).confidence_interval(),
        "p": stats.wilcoxon(first, second).pvalue,
    }


def main() -> None:
    random, cases = np.random.default_rng(0), []
    for subjects in (6, 13, 14, 30, 50, 51, 120):
        # Sixteenths are exact, and give ties and zeros.
        for steps in (2**20, 16):
            first = random.beta(3, 2, subjects)
            second = np.clip(first + random.normal(-0.03, 0.08, subjects), 0, 1)
            cases.append(record(*(np.round(own * steps) / steps for own in (first, second))))
    OUT.write_text(json.dumps(cases) + "\n")


if __name__ == "__main__":
    main()
