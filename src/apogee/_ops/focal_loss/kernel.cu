// Sigmoid focal loss: each block's share of it, or with DIFFERENTIATES its gradient. reference.py has the formula.
// The arithmetic outlasts the memory traffic, so the main loop knows only negatives, and positives come afterwards.
#include "_ops/rows.cuh"
#include "variant.cuh"

constexpr int IGNORED = -2, ROUND = THREADS * LOADS * VECTOR, TILE = ROUNDS * ROUND;

struct Arguments {
  const T* logits;
  const int64* targets;
  const Count* positives;
  const Real* grad;
  Real* shares;
  T* slopes;
  int64 count, classes;
  double of_positive, of_negative, gamma, shift;
};

// log(1 + x) / x on [0, 1], to 2.2e-7 of its size. The hardware's logarithm would lose the digits of a small x.
DEVICE float log1p_over(float x) {
  float sum = -0.00877893344f;
  sum = sum * x + 0.0449865684f, sum = sum * x - 0.109022811f, sum = sum * x + 0.178472027f;
  sum = sum * x - 0.245368645f, sum = sum * x + 0.332840621f, sum = sum * x - 0.499981791f;
  return sum * x + 1;
}
DEVICE double log1p_over(double x) { return x == 0 ? 1 : log1p(x) / x; }

struct Focus {
  Real gamma, rate, shift;

  // The term of u, or its slope times `factor`.
  DEVICE Real at(Real u, Real factor) const {
    const Real odds = exponential(-fabs(u)), excess = odds * log1p_over(odds);  // of softplus over ReLU
    const Real below = fmax(-u, (Real)0);
    Real entropy = excess + fmax(u, (Real)0);
    if (SMOOTHS) entropy -= shift * u;
    if (!DIFFERENTIATES) return two_to_the(rate * (excess + below)) * entropy;
    // Both sigmoids have the divisor 1 + odds, which joins the weight's exponent.
    const Real pull = factor * gamma * entropy;
    Real slope = u > 0 ? pull * odds + factor : factor * odds + pull;
    if (SMOOTHS) slope -= factor * shift * (1 + odds);
    return two_to_the((rate - (Real)LOG2_E) * excess + rate * below) * slope;
  }
};

DEVICE bool is_valid(int64 target, int classes) { return target >= IGNORED && target < classes; }

// A bit for each negative among the VECTOR logits from `column` on.
DEVICE unsigned negatives_of(int column, int target, int classes) {
  const int real = target == IGNORED || classes < column ? 0 : classes - column;
  const unsigned to_target = target - column;
  return ((1u << (real < VECTOR ? real : VECTOR)) - 1) & ~(1u << (to_target < VECTOR ? to_target : VECTOR));
}

KERNEL(THREADS) focal_loss(const Arguments a) {
  const uint64 start = (uint64)blockIdx.x * TILE;
  const unsigned size = a.count - start < TILE ? a.count - start : TILE, lead = start % WIDTH;
  const int64* targets = a.targets + start / WIDTH;
  const T* logits = a.logits + start;
  const int classes = a.classes;
  const Focus focus = {(Real)a.gamma, (Real)a.gamma * (Real)-LOG2_E, (Real)a.shift};
  const Real scale = quotient(DIFFERENTIATES ? *a.grad : (Real)1, (Real)*a.positives);
  const Real of_negative = (Real)a.of_negative * scale, of_positive = (Real)a.of_positive * scale;

  Real negatives = 0, positives = 0;
  ROLLED for (unsigned first = threadIdx.x * VECTOR; first < size; first += ROUND) {
    Chunk<T, VECTOR> chunks[LOADS];
    int64 wanted[LOADS];
    unsigned places[LOADS];
    UNROLLED for (int k = 0; k < LOADS; ++k) {
      const unsigned at = first + k * THREADS * VECTOR;
      places[k] = at < size ? at : first;  // beyond the end a thread repeats itself, which needs no branch
      chunks[k].read(logits + places[k]), wanted[k] = __ldg(targets + (lead + places[k]) / WIDTH);
    }
    UNROLLED for (int k = 0; k < LOADS; ++k) {
      const bool is_repeat = !DIFFERENTIATES && k > 0 && places[k] == first;
      const unsigned counted = negatives_of((lead + places[k]) % WIDTH, is_repeat ? IGNORED : wanted[k], classes);
      const Real factor = is_valid(wanted[k], classes) ? of_negative : not_a_number<Real>();
      Real values[VECTOR];
      widen_into(values, chunks[k]);
      UNROLLED for (int i = 0; i < VECTOR; ++i) {
        const Real result = focus.at(values[i], factor);
        values[i] = counted >> i & 1 ? result : 0;
        negatives = counted >> i & 1 ? negatives + result : negatives;
      }
      if (DIFFERENTIATES) store_narrowed(a.slopes + start + places[k], values);
    }
  }

  if (DIFFERENTIATES) __syncthreads();  // a positive's slope replaces the zero that another thread wrote
  ROLLED for (unsigned row = threadIdx.x; row <= (lead + size - 1) / WIDTH; row += THREADS) {
    const int64 target = targets[row];
    const unsigned at = row * WIDTH + (unsigned)target - lead;
    if (!is_valid(target, classes)) {
      positives = not_a_number<Real>();
    } else if (target >= 0 && at < size) {
      const Real result = focus.at(-widen<Real>(logits[at]), -of_positive);
      if (DIFFERENTIATES) a.slopes[start + at] = narrow<T>(result);
      positives += result;
    }
  }
  if (!DIFFERENTIATES) {
    Real share[1] = {negatives * of_negative + positives * of_positive};
    team_fold<Sum, THREADS>(share, 0);
    if (threadIdx.x == 0) a.shares[blockIdx.x] = share[0];
  }
}
