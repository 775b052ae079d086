"""The constants of character n-gram hashing. They determine the rows of saved embeddings, so they are a stored format.

An n-gram's hash is the sum of its tokens' hashes, last token first, times HASH_MULTIPLIERS, modulo HASH_MODULUS.
"""

import numpy as np

MAX_NGRAM_SIZE = 10
NGRAM_SIZES = np.array([1, 2, 3, 4, MAX_NGRAM_SIZE])  # An n-gram is truncated at the start of its word.
HASH_MODULUS = 2**31 - 1
HASH_MULTIPLIERS = np.array([pow(48_271, 101 + 7 * offset, HASH_MODULUS) for offset in range(MAX_NGRAM_SIZE)])
