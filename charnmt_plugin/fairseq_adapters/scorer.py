"""fairseq-generate's default score under charnmt's task: sacrebleu on detokenized, cased text."""

from fairseq.dataclass import FairseqDataclass
from fairseq.scoring import BaseScorer, register_scorer

from charnmt_plugin.evaluation.bleu import build_bleu

NAME = "detokenized_bleu"


@register_scorer(NAME, dataclass=FairseqDataclass)
class DetokenizedBleu(BaseScorer):
    language = ""  # The target language. The task sets it, because fairseq passes a scorer no model.

    def score(self) -> float:
        return build_bleu(self.language, [self.ref]).corpus_score(self.pred, None).score

    def result_string(self) -> str:
        bleu = build_bleu(self.language, [self.ref])
        return f"{bleu.corpus_score(self.pred, None)} {bleu.get_signature()}"
