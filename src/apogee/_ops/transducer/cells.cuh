// Where a sample's cells lie. The arrays of the lattice are never packed: they are (batch, frames, positions).
// The variant must come before it.
#pragma once
#include "_runtime/common.cuh"

enum Plane { BY_BLANK, BY_LABEL, PEAK, LOG_MASS };  // of the edges

struct Batch {
  const FrameCount* f_len;
  const LabelCount* y_len;
  const Offset* offsets;
  int64 rows, samples, frames, positions;

  DEVICE int64 cells() const { return samples * frames * positions; }
};

struct Extent {
  int height, width, pitch;
  int64 start;  // the sample's first row of logits; its frames are `pitch` rows apart
  bool is_sound;

  DEVICE Extent(const Batch& batch, int64 sample) {
    const int64 frames = batch.f_len[sample], labels = batch.y_len[sample];
    is_sound = frames >= 1 && frames <= batch.frames && labels >= 0 && labels < batch.positions;
    height = frames, width = labels + 1;
    start = sample * batch.frames * batch.positions, pitch = batch.positions;
    if (PACKED) {
      const int64 stop = batch.offsets[sample];
      start = sample ? batch.offsets[sample - 1] : 0, pitch = width;
      is_sound = is_sound && start >= 0 && stop >= start && stop <= batch.rows && stop - start == (int64)height * width;
    }
    if (!is_sound) height = width = 0, pitch = 1;
  }
};
