#!/usr/bin/env bash
# English to German on Multi30k: a 500-merge parent, then its character-level child.
# Usage: run.sh [CORPUS_DIRECTORY [CHILD_FLAG...]]. Run it again to resume. See README.md for the variables.
set -euo pipefail

work_directory=${WORK:-runs/multi30k}
arch=${ARCH:-char_transformer_small}
corpus_directory=${1:-$work_directory/corpus}
data_bin=$work_directory/data-bin

download_corpus() {
  local base_url=${MULTI30K_URL:-https://raw.githubusercontent.com/multi30k/dataset/master/data/task1/raw}
  mkdir -p "$corpus_directory"
  for split in train:train valid:val test:test_2016_flickr; do
    for language in en de; do
      local file=$corpus_directory/${split%:*}.$language.gz
      [ -f "$file" ] && continue
      curl --fail --location --output "$file.part" "$base_url/${split#*:}.$language.gz"
      mv "$file.part" "$file"
    done
  done
}

# train_model NAME UPDATES [FLAG...]. The learning rate decays to zero, so the last checkpoint is the best.
train_model() {
  local name=$1 update_count=$2
  shift 2
  [ -f "$work_directory/$name/done" ] && return
  fairseq-train "$data_bin" --user-dir charnmt_plugin --task bpe_truncation --save-dir "$work_directory/$name" \
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 4000 \
    --optimizer muon --weight-decay 0.01 --clip-norm 1 \
    --lr-scheduler polynomial_decay --warmup-updates 100 --total-num-update "$update_count" \
    --max-update "$update_count" --no-epoch-checkpoints --log-format simple --log-interval 50 "$@"
  touch "$work_directory/$name/done"
}

score_model() {
  for split in valid test; do
    fairseq-generate "$data_bin" --user-dir charnmt_plugin --task bpe_truncation \
      --path "$work_directory/$1/checkpoint_last.pt" --gen-subset $split > "$work_directory/$1/$split.txt"
    echo "$1: $(tail -n 1 "$work_directory/$1/$split.txt")"
  done
}

[ $# -gt 0 ] || download_corpus
[ -d "$data_bin" ] || charnmt prepare -s en -t de --merges 8000 --destdir "$data_bin" \
  --trainpref "$corpus_directory/train" --validpref "$corpus_directory/valid" --testpref "$corpus_directory/test"

train_model parent 1200 --arch char_transformer_small --merges 500 --lr 3e-3 ${SIZES:-}
train_model "$arch" 2600 --arch "$arch" --merges 0 --lr 3e-3 --dropout 0 \
  --finetune-from-parent "$work_directory/parent/checkpoint_last.pt" "${@:2}"
score_model parent
score_model "$arch"
echo "Finished in $((SECONDS / 60)) min $((SECONDS % 60)) s."
