"""SentencePiece models, trained as a user of upstream fairseq would train them."""

import io

import sentencepiece


def train_sentencepiece_model(lines, **options):
    """Train a SentencePiece model on `lines`, and return it serialized."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, hard_vocab_limit=False, minloglevel=2, **options
    )
    return model.getvalue()
