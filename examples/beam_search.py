"""Beam search with SpeechBrain's searcher, on a checkpoint of the attention or joint config.

    python examples/beam_search.py CHECKPOINT MANIFEST --beam-size 8

The searcher takes encoder frames and relative lengths, which is what a `PaddedData` unpacks as.
It rounds the lengths back to counts, and gets the exact ones.
"""

import argparse

import torch
from speechbrain.decoders.seq2seq import S2SBeamSearcher

from lengthwise import PaddedData, SpeechDataModule
from lengthwise.recipes import AttentionModel


class Searcher(S2SBeamSearcher):
    """Tells SpeechBrain's search how to step the reference decoder."""

    def __init__(self, model, beam_size):
        super().__init__(
            bos_index=model.bos_id,
            eos_index=model.eos_id,
            min_decode_ratio=0,
            max_decode_ratio=1,
            beam_size=beam_size,
            using_eos_threshold=False,
        )
        self.decoder = model.decoder

    def set_n_out(self):
        return self.decoder.output.out_features

    def reset_mem(self, batch_size, device):
        return None

    def forward_step(self, inp_tokens, memory, enc_states, enc_lens):
        # By now there is a copy of each utterance for each beam, and the lengths are counts.
        attended, state = memory or self.decoder.start(PaddedData.from_counts(enc_states, enc_lens))
        logits, state = self.decoder.step(inp_tokens, attended, state)
        return logits.log_softmax(-1), (attended, state), state.weights

    def permute_mem(self, memory, index):
        attended, state = memory
        return attended, state._make(part[index] for part in state)


@torch.no_grad()
def beam_search(model, wav, beam_size):
    """The ids of each utterance's best hypothesis."""
    frames, lengths = model.encoder(wav)
    return Searcher(model, beam_size)(frames, lengths)[0]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint")
    parser.add_argument("manifest")
    parser.add_argument("--beam-size", type=int, default=8)
    options = parser.parse_args(argv)

    model = AttentionModel.load_from_checkpoint(options.checkpoint, map_location="cpu").eval()
    data = SpeechDataModule(predict=options.manifest, sample_rate=model.hparams.sample_rate)
    data.setup("predict")
    for batch in data.predict_dataloader():
        for name, ids in zip(
            batch.id, beam_search(model, batch.wav, options.beam_size), strict=True
        ):
            print(name, model.tokenizer.decode(ids))


if __name__ == "__main__":
    main()
