// Which keys of a row are read and written. Teams beyond the last row have none, but must join their warp's folds.
#pragma once
#include "_ops/softmax/weights.cuh"

struct Keys {
  Counter row;
  int64 start;
  int written, seen;

  DEVICE Keys(Counter rows, const Divisor& queries, int keys) {
    row = team_index() < rows ? team_index() : 0, start = (int64)row * keys;
    seen = written = team_index() < rows ? keys : 0;
    const Counter later_queries = (Counter)queries.size - 1 - queries.remainder(row);
    if (CAUSAL) seen = later_queries < seen ? seen - later_queries : 0;
  }
};
