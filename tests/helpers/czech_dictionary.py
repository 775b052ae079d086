"""A small dictionary in MorphoDiTa's binary format, so that tests run the real library. The tags are model-labelled."""

import lzma
import struct

from ufal.morphodita import Morpho

# Each form, then the first positions of each of its Prague tags.
FORMS = """
on PPYS1--3; ona PPFS1--3; oni PPMP1--3; ho PHZS4--3; ji PPFS4--3; je PPXP4--3 VB-S---3P-AA
vidí VB-S---3P-AA VB-P---3P-AA; vidím VB-S---1P-AA; viděl VpYS---XR-AA; nevidím VB-S---1P-NA; slyším VB-S---1P-AA
bych Vc-S---1; budu VB-S---1F-AA; vidět Vf--------A; zpívá VB-S---3P-AA; zpívám VB-S---1P-AA; zpíváme VB-P---1P-AA
zpíval VpYS---XR-AA; hraje VB-S---3P-AA; hrajeme VB-P---1P-AA; hrál VpYS---XR-AA; mám VB-S---1P-AA; čtu VB-S---1P-AA
pes NNMS1; psa NNMS2 NNMS4; psy NNMP4 NNMP7; psem NNMS7; psovi NNMS3 NNMS6; kočku NNFS4; kočce NNFS3 NNFS6; kočky NNFP4
velký AAYS1----1A AAIS4----1A; větší AAXXX----2A; největší AAXXX----3A; velkou AAFS4----1A AAFS7----1A
velkého AAMS4----1A; velkým AAMS7----1A; velkými AAXP7----1A; malou AAFS4----1A; starou AAFS4----1A; novou AAFS4----1A
bílou AAFS4----1A; který P4YS1; která P4FS1; kteří P4MP1; k RR--3; s RR--7; dům NNIS4; knihu NNFS4; auto NNNS4
"""


def write_dictionary(path):
    """Write `FORMS` to `path` as a dictionary that `Morpho.load` accepts."""
    entries = [entry.split() for entry in FORMS.strip().replace("\n", ";").split(";")]
    forms = [form.encode() for form, *_ in entries]
    tags = [tag.ljust(15, "-").encode() for _, *form_tags in entries for tag in form_tags]

    def pack_uint16(*values):
        return struct.pack(f"<{len(values)}H", *values)

    # Each form is a lemma, a root and a separate class, and takes the empty suffix.
    length_count = max(map(len, forms)) + 1
    body = (
        bytes([15])
        + 2 * struct.pack(f"<B{length_count}I", length_count, *[16] * length_count)
        + struct.pack("<I", len(forms))
    )
    for index, (previous_form, form) in enumerate(zip([b"", *forms], forms, strict=False)):
        body += bytes([len(previous_form), len(form)]) + form + bytes([0, 1, 0]) + pack_uint16(index)
    body += pack_uint16(len(tags)) + b"".join(bytes([15]) + tag for tag in tags)
    tag_offsets = [sum(len(entry) - 1 for entry in entries[:end]) for end in range(len(entries) + 1)]
    suffix = pack_uint16(len(forms), *range(len(forms)), *tag_offsets, *range(len(tags)))
    body += struct.pack("<B4I", 1, 2, 0, len(suffix), len(suffix)) + suffix + bytes(2)  # No guessers.

    compressed = lzma.compress(body, lzma.FORMAT_ALONE)
    for marker_size in range(12):  # MorphoDiTa rejects the variable-length LZMA end marker that Python writes.
        stream = compressed[13 : len(compressed) - marker_size]
        checksum = (len(body) * 19991 + len(stream) * 199999991 + 1234567890) % 2**32
        path.write_bytes(struct.pack("<B3I", 0, len(body), len(stream), checksum) + compressed[:5] + stream)
        if Morpho.load(str(path)):
            return
