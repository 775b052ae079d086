#!/usr/bin/env bash
# Trains run.sh's character-level child from a parent that upstream fairseq trained without charnmt.
# Usage: from_stock.sh CORPUS_DIRECTORY subword_nmt|sentencepiece. Run it again to resume.
set -euo pipefail

corpus_directory=$1 bpe_type=$2
export WORK=${WORK:-runs/multi30k-$bpe_type}
merges=${MERGES:-500}
mkdir -p "$WORK"

read_corpus() { gzip -dcf "$corpus_directory/$1"*; }

case $bpe_type in
  subword_nmt)
    bpe_flags=(--bpe-codes "$WORK/codes")
    learn_bpe() { subword-nmt learn-bpe --symbols "$merges" --output "$WORK/codes"; }
    apply_bpe() { subword-nmt apply-bpe --codes "$WORK/codes"; } ;;
  sentencepiece)
    bpe_flags=(--sentencepiece-model "$WORK/pieces.model")
    run_sentencepiece() { python -c "import sys, sentencepiece as spm; $1" "$WORK/pieces" $((merges + 100)); }
    learn_bpe() {
      run_sentencepiece 'spm.SentencePieceTrainer.train(sentence_iterator=sys.stdin, model_prefix=sys.argv[1],
        minloglevel=2, vocab_size=int(sys.argv[2]), model_type="bpe", character_coverage=1.0)'
    }
    apply_bpe() {
      run_sentencepiece 'model = spm.SentencePieceProcessor(sys.argv[1] + ".model")
for line in sys.stdin: print(*model.encode(line, out_type=str))'
    } ;;
  *) echo "The BPE type must be subword_nmt or sentencepiece, not $bpe_type." >&2; exit 2 ;;
esac

if [ ! -f "$WORK/stock/done" ]; then
  if [ ! -d "$WORK/data-bin" ]; then
    read_corpus train. | learn_bpe
    for file in {train,valid,test}.{en,de}; do read_corpus $file | apply_bpe > "$WORK/$file"; done
    rm -rf "$WORK/data-bin.part"
    fairseq-preprocess -s en -t de --joined-dictionary --destdir "$WORK/data-bin.part" \
      --trainpref "$WORK/train" --validpref "$WORK/valid" --testpref "$WORK/test"
    mv "$WORK/data-bin.part" "$WORK/data-bin"
  fi
  fairseq-train "$WORK/data-bin" --save-dir "$WORK/stock" --arch transformer --share-all-embeddings \
    --{encoder,decoder}-{layers=3,embed-dim=256,ffn-embed-dim=1024,attention-heads=4,normalize-before} ${SIZES:-} \
    --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --max-tokens 4000 \
    --optimizer adam --adam-betas '(0.9, 0.98)' --lr 2e-3 --clip-norm 1 \
    --lr-scheduler polynomial_decay --warmup-updates 200 --total-num-update 1200 --max-update 1200 \
    --no-epoch-checkpoints --log-format simple --log-interval 50
  touch "$WORK/stock/done"
fi

upstream_checkpoint=$WORK/stock/checkpoint_last.pt parent_checkpoint=$WORK/parent/checkpoint_last.pt
charnmt import "$upstream_checkpoint" --data "$WORK/data-bin" "${bpe_flags[@]}" --out "$parent_checkpoint" --overwrite
touch "$WORK/parent/done"
read_corpus test.en > "$WORK/source.txt"
fairseq-interactive "$WORK/data-bin" --path "$upstream_checkpoint" --bpe "$bpe_type" "${bpe_flags[@]}" \
  --input "$WORK/source.txt" --buffer-size 1000 --batch-size 64 | grep '^D-' | cut -f 3- > "$WORK/stock/test.de"
charnmt translate "$parent_checkpoint" -i "$WORK/source.txt" -o "$WORK/parent/test.de" \
  --raw --precision fp32 --prune-margin 0
paste "$WORK/stock/test.de" "$WORK/parent/test.de" |
  awk -F '\t' '$1 == $2 { same++ } END { print same + 0, "of", NR, "translations are identical after the import." }'

"$(dirname "$0")/run.sh" "$corpus_directory" --bpe "$bpe_type" "${bpe_flags[@]}"
