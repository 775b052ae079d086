#!/usr/bin/env bash
# The settings of Libovický and Fraser (2020) or Banar et al. (2020), for one GPU. Run it again to resume.
# Usage: run.sh CORPUS_DIRECTORY finetune|conv. See README.md for the variables.
set -euo pipefail

corpus_directory=${1:?Usage: run.sh CORPUS_DIRECTORY finetune|conv}
recipe=${2:?Usage: run.sh CORPUS_DIRECTORY finetune|conv}
shift 2
extra_flags=("$@")
source_lang=${SOURCE:-en} target_lang=${TARGET:-de}
work_directory=${WORK:-runs/wmt14}
task_flags=(--user-dir charnmt_plugin --task bpe_truncation)

# prepare_data_bin [FLAG...]
prepare_data_bin() {
  data_bin=$work_directory/$recipe-data-bin
  [ -d "$data_bin" ] || charnmt prepare -s "$source_lang" -t "$target_lang" --destdir "$data_bin" \
    --trainpref "$corpus_directory/train" --validpref "$corpus_directory/valid" --testpref "$corpus_directory/test" "$@"
}

# train_model NAME [FLAG...]
train_model() {
  local name=$1
  shift
  [ -f "$work_directory/$name/done" ] && return
  fairseq-train "$data_bin" "${task_flags[@]}" --save-dir "$work_directory/$name" \
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 \
    --optimizer adam --adam-betas '(0.9, 0.98)' --adam-eps 1e-9 --max-tokens 6144 --update-freq 4 \
    --save-interval-updates 5000 --keep-interval-updates 5 --no-epoch-checkpoints \
    "$@" ${extra_flags[@]+"${extra_flags[@]}"}
  touch "$work_directory/$name/done"
}

# score_model NAME [FLAG...]
score_model() {
  local name=$1
  shift
  fairseq-generate "$data_bin" "${task_flags[@]}" --path "$work_directory/$name/checkpoint_best.pt" "$@" \
    > "$work_directory/$name/test.txt"
  tail -n 1 "$work_directory/$name/test.txt"
}

# A Noam schedule peaks at factor / sqrt(embed_dim × warmup_updates): 7e-4 for Vaswani et al. (2017),
# and 9.9e-4 for factor 2 with 8,000 warm-up updates.
case $recipe in
  finetune)
    prepare_data_bin --merges 32000
    train_model parent --arch char_transformer_base --merges "${PARENT_MERGES:-500}" --patience 5 \
      --lr-scheduler inverse_sqrt --lr 7e-4 --warmup-updates 4000
    train_model child --arch char_transformer_base --merges 0 --patience 5 \
      --finetune-from-parent "$work_directory/parent/checkpoint_best.pt" --lr-scheduler fixed --lr 1e-5
    score_model child --beam 12 --lenpen 0.4
    ;;
  conv)
    prepare_data_bin --merges 0 --alphabet-size 300 --max-chars 450
    train_model conv --arch conv_pool_highway --max-update 100000 \
      --lr-scheduler inverse_sqrt --lr 9.9e-4 --warmup-updates 8000
    score_model conv --beam 20
    ;;
  *)
    echo "The recipe '$recipe' is not finetune or conv." >&2
    exit 2
    ;;
esac
