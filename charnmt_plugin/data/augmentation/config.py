"""The kinds of augmentation that apply to a fraction of the training pairs."""

# Each kind, with the fraction that --augment gives it. Its flag is --augment-KIND.
DEFAULT_FRACTIONS = {
    "uppercase": 0.02,
    "title_case": 0.02,
    "punctuation": 0.05,
    "single_words": 0.03,
    "numbers": 0.06,
    "codes": 0.04,
    "urls": 0.03,
    "emoji": 0.02,
}
