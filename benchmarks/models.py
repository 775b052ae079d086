"""How the benchmarks' models are trained, on Multi30k."""

from typing import NamedTuple

from benchmarks.measure import TASK_FLAGS

PRETRAINED_MODEL_FILES = {"small": "plain.pt", "recipe": "recipe.pt"}  # In the directory of --models.

_COMMON_FLAGS = (
    f"{TASK_FLAGS} --arch char_transformer_small --criterion label_smoothed_cross_entropy --label-smoothing 0.1 "
    "--dropout 0 --optimizer muon --weight-decay 0.1 --clip-norm 1 --lr-scheduler polynomial_decay --batch-size 64 "
    "--no-epoch-checkpoints --disable-validation --distributed-world-size 1"
)
_WARM_UP_UPDATE_COUNT = 60
_NARROW_FLAGS = "--encoder-embed-dim 128 --encoder-ffn-embed-dim 512"
_RECIPE_SIZE_FLAGS = f"{_NARROW_FLAGS} --encoder-layers 4 --decoder-layers 1"


class TrainingPlan(NamedTuple):
    flags: str
    update_count: int
    parent: str | None = None
    learning_rate: float = 6e-3

    def format_flags(self) -> str:
        """Return the flags for fairseq-train, except for the paths."""
        return (
            f"{_COMMON_FLAGS} {self.flags} --lr {self.learning_rate} --max-update {self.update_count} "
            f"--total-num-update {self.update_count} "
            f"--warmup-updates {min(_WARM_UP_UPDATE_COUNT, self.update_count // 2)}"
        )


TRAINING_PLANS = {
    "small-parent": TrainingPlan("--merges 500", 500, learning_rate=3e-3),
    "small": TrainingPlan("--merges 0", 1100, "small-parent", learning_rate=3e-3),
    "narrow-parent": TrainingPlan(f"--merges 500 {_NARROW_FLAGS} --encoder-layers 2 --decoder-layers 2", 600),
    "narrow": TrainingPlan("--merges 0", 1300, "narrow-parent"),
    "subwords": TrainingPlan(f"--merges 2000 {_RECIPE_SIZE_FLAGS}", 1000),
    "recipe-parent": TrainingPlan(
        f"--source-merges 0 --target-merges 2000 --pool-words --source-typos 0.2 {_RECIPE_SIZE_FLAGS}", 1040
    ),
    "recipe": TrainingPlan("--merges 0 --decoder-ngrams --word-positions --source-typos 0.2", 1250, "recipe-parent"),
}
