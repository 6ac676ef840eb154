"""wav2vec 2.0 sealed in place on read speech, and five models run from their exported files.

    python benchmarks/deployment.py MANIFEST [transcripts] [lora] [exports]

MANIFEST lists English speech with its text.
"""

import argparse
import copy
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jiwer
import peft
import torch
import torchaudio
import transformers
from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN

import lengthwise as lw

MODEL, BATCH_SIZE = "facebook/wav2vec2-base-960h", 8


def speech(manifest):
    data = lw.SpeechDataModule(predict=manifest, batch_size=1, num_workers=0)
    data.prepare_data()
    data.setup("predict")
    batches = sorted(data.predict_dataloader(), key=lambda batch: batch.id)
    texts = [" ".join(re.findall("[A-Z']+", batch.text[0].upper())) for batch in batches]
    return [batch.wav.data[0] for batch in batches], texts


def inputs_of(processor, wavs, texts):
    given = {"sampling_rate": 16000, "return_tensors": "pt", "return_attention_mask": True}
    inputs = processor.feature_extractor([w.numpy() for w in wavs], padding=True, **given)
    labels = processor.tokenizer(texts, padding=True, return_tensors="pt")
    return {**inputs, "labels": labels.input_ids.masked_fill(labels.attention_mask == 0, -100)}


@torch.no_grad()
def transcripts(model, processor, wavs, texts):
    def run(module, size):
        said, loss = [], 0.0
        for at in range(0, len(wavs), size):
            output = module(**inputs_of(processor, wavs[at : at + size], texts[at : at + size]))
            said += processor.batch_decode(output.logits.argmax(-1))
            loss += float(output.loss)
        return said, loss

    alone = run(model, 1)
    sealed = lw.seal_(copy.deepcopy(model))
    runs = {"alone": alone, "unsealed": run(model, BATCH_SIZE), "sealed": run(sealed, BATCH_SIZE)}
    for name, (said, loss) in runs.items():
        changed = sum(a != b for a, b in zip(said, alone[0], strict=True))
        print(
            f"{name:9} WER {jiwer.wer(texts, said):.1%}, loss {loss:.3f}, "
            f"{changed} of {len(texts)} transcripts differ from alone"
        )


def lora(model, processor, wavs, texts, steps=8):
    """On the shortest clips, with the model's own dropout, layer drop and SpecAugment."""
    rows = sorted(range(len(wavs)), key=lambda row: len(wavs[row]))[:4]
    inputs = inputs_of(processor, [wavs[row] for row in rows], [texts[row] for row in rows])
    model = lw.seal_(copy.deepcopy(model), fallback=False)
    torch.nn.init.uniform_(model.wav2vec2.masked_spec_embed)  # the checkpoint has none
    model.freeze_feature_encoder()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 5e-4)

    @torch.no_grad()
    def losses():
        alone = [inputs_of(processor, [wavs[row]], [texts[row]]) for row in rows]
        total = sum(model.eval()(**each).loss for each in alone)
        return f"{model(**inputs).loss:.3f} in the batch, {total:.3f} alone"

    before = losses()
    for _ in range(steps):
        optimizer.zero_grad()
        model.train()(**inputs).loss.backward()
        optimizer.step()
    print(f"LoRA: the loss was {before}; after {steps} steps it is {losses()}")


def exported_models(model):
    """By name: the module, and the sizes around the time axis. Only the first is pretrained."""
    codec = transformers.DacModel(transformers.DacConfig(downsampling_ratios=[2, 4, 5, 8]))
    return {
        "wav2vec2-base-960h": (model, None),
        "the default CTC recipe": (lw.recipes.CTCModel(30), None),
        "torchaudio's Conformer": (torchaudio.models.Conformer(80, 4, 256, 4, 31), 80),
        "ECAPA-TDNN": (ECAPA_TDNN(80), 80),
        "DAC's encoder": (lw.Chain(lambda wav: wav[:, None], lw.seal(codec.encoder)), None),
    }


@torch.no_grad()
def exports(model, wavs):
    fbank = lw.Chain(lw.nn.Fbank(16000, n_mels=80), lw.nn.UtteranceNorm())

    def batch(size, *spans):
        cut = [wavs[row][:count] for row, count in spans]
        padded = lw.PaddedData(*lw.batch_pad_right(cut))
        return fbank(padded) if size else lw.nn.UtteranceNorm()(padded)

    for name, (module, size) in exported_models(model).items():
        module.eval()
        example = batch(size, (0, 24000), (2, 20000))
        batches = [
            batch(size, (0, 70001)),
            batch(size, (2, 51234), (3, 9000), (4, 33333), (5, 50000), (6, 17777), (8, 4321)),
        ]
        plain = lw.Chain(module) if size or module is model else module
        for suffix in (".pt2", ".onnx"):
            with tempfile.TemporaryDirectory() as folder:
                start, file = time.perf_counter(), f"model{suffix}"
                lw.export(module, example, Path(folder, file))
                seconds = time.perf_counter() - start
                torch.save({file: [(b.data, b.counts) for b in batches]}, Path(folder, "in"))
                script = Path(__file__).resolve().with_name("exported.py")
                subprocess.run([sys.executable, script, "in", "out", file], cwd=folder, check=True)
                results = torch.load(Path(folder, "out"))[file]
            worst = max(map(max, map(errors, [plain] * len(batches), batches, results)))
            print(f"{name:24} {suffix:5} within {worst:.1e} of alone; written in {seconds:.0f} s")


def errors(module, padded, outputs):
    for row, each in enumerate(padded.unpad()):
        alone, found = module(lw.PaddedData(each[None], [1.0])), outputs[0][row]
        if isinstance(alone, lw.PaddedData):
            found = found.narrow(alone.time_dim - 1, 0, int(outputs[1][row]))
        assert found.shape == alone.data[0].shape
        yield float((found - alone.data[0]).abs().max() / alone.data.abs().max())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest")
    parser.add_argument("parts", nargs="*", default=["transcripts", "lora", "exports"])
    options = parser.parse_args()
    transformers.set_seed(0)
    model = transformers.Wav2Vec2ForCTC.from_pretrained(MODEL).eval()
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    wavs, texts = speech(options.manifest)
    if "transcripts" in options.parts:
        transcripts(model, processor, wavs, texts)
    if "lora" in options.parts:
        lora(model, processor, wavs, texts)
    if "exports" in options.parts:
        exports(model, wavs)


if __name__ == "__main__":
    main()
