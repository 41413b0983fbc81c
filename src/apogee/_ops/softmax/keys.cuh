// Which keys of a row are read and written. Teams beyond the last row have none, but must join their warp's folds.
#pragma once
#include "_ops/softmax/weights.cuh"

struct Keys {
  int64 start;
  int written, seen;

  DEVICE Keys(int64 rows, Counter queries, int keys) : start((int64)team_index() * keys) {
    seen = written = team_index() < rows ? keys : 0;
    const Counter later_queries = CAUSAL ? queries - 1 - team_index() % queries : 0;
    if (CAUSAL) seen = later_queries < seen ? seen - later_queries : 0;
  }
};
