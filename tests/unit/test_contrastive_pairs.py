from helpers.paths import SHARED_DATA, needs_shared_data

from charnmt_plugin.evaluation.contrastive import read_contrastive_pairs


@needs_shared_data
def test_published_lingeval97_entry_is_parsed():
    pairs = read_contrastive_pairs(SHARED_DATA / "metrics/lingeval97-sample.json")
    assert [pair.category for pair in pairs] == [
        "np_agreement",
        "polarity_particle_nicht_ins",
        "subj_verb_agreement",
    ]
