"""Reading the data-bins that the tests prepare."""

from charnmt_plugin.data.data_bin import DataBin


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def decode_split(directory, split, language):
    data_bin = DataBin(directory)
    vocabulary = data_bin.build_vocabulary_pair(data_bin.build_tokenizers(), [None, None]).source
    dataset = data_bin.open_split(split, language)
    return [vocabulary.decode(dataset[index]) for index in range(len(dataset))]
