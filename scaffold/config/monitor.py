"""Decides whether a lower or a higher value of the monitored metric is better."""

import re
from typing import Any

from scaffold.errors import Mistake

# A stored run with `monitor.mode: null` depends on these words. Adding one must not change the mode of any name that
# has one today, so that rules out moving or removing a word.
LOWER_IS_BETTER = "loss|error|err|perplexity|ppl|nll|bpc|bpb|mse|rmse|mae|mape|rmsle|wer|cer|fid|kid|lpips|ece|brier"
HIGHER_IS_BETTER = (
    "accuracy|acc|f1|auc|auroc|auprc|ap|map|iou|miou|dice|jaccard|precision|recall|mcc|r2|psnr|ssim|bleu|rouge|rougel"
    "|ndcg|mrr|reward"
)
# A name with one of these words, such as `neg_loss` or `accuracy_drop`, may mean the opposite of its other words.
REVERSING = "neg|negative|minus|inv|inverse|drop|gap|diff|delta|change|reduction|improvement|ratio|std|var|variance"


def mode_from_name(metric: str | None) -> str | None:
    """Return "min" or "max" if the metric's name leaves no doubt, and otherwise None.

    In `val/noisy/recall/3`, the last part that has a letter is the name. The parts before it name datasets.
    """
    parts = [part for part in str(metric or "loss").lower().split("/") if re.search("[a-z]", part)]
    name = parts[-1] if parts else ""
    if _has_word(REVERSING, name):
        return None
    if re.search(r"(?<![a-z])loss$", name):  # This covers `dice_loss`.
        return "min"
    is_lower_better = _has_word(LOWER_IS_BETTER, name)
    if is_lower_better == _has_word(HIGHER_IS_BETTER, name):
        return None
    return "min" if is_lower_better else "max"


def mode_of(monitor: Any) -> str:
    """Return the mode of the config's section `monitor`. A run that has none never starts, so any will do for it."""
    return monitor.mode or mode_from_name(monitor.metric) or "min"


def check_mode_is_known(monitor: Any) -> None:
    """Raise a Mistake unless the section `monitor` has a mode, or a metric whose name implies one.

    Call it once the metric is known to exist, since a misspelled name deserves another message.
    """
    if monitor.mode is None and mode_from_name(monitor.metric) is None:
        raise Mistake(
            f"monitor.metric={monitor.metric} needs monitor.mode=max if higher is better, or monitor.mode=min."
        )


def _has_word(words: str, name: str) -> bool:
    return re.search(rf"(?<![a-z])({words})(?![a-z])", name) is not None
