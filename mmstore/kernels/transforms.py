"""The constants that the block codec shares with its kernels, which are slow to import."""

import enum

SKIP = 255  # a gap that passes this many elements, and changes none
ESCAPE = 15  # a nibble whose byte is stored apart
# The values that the encoder gives nibbles. A Huffman code in zstd has at most 11 bits, so each
# rare pair takes code space from the common ones: 12 leaves exponents 0.4% smaller than 15.
SPAN = 12
SAMPLE, RUN = 2048, 16  # the elements in a sample, and how many of them are adjacent


class Transform(enum.IntEnum):
    """What is done to elements before they are split into byte planes."""

    NONE = 0
    FLOATS = 1  # the sign moves from above the exponent to below it
    STEPS = 2  # the difference from the base, with its sign in the lowest bit
    SIGNED = 3  # the same, from zero
