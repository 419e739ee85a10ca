// Seeded random networks and ragged passes through the whole core, for the sanitizers to watch. Every array is exactly
// as large as it must be. A row must keep its bits whatever its neighbours, its marks and the number of threads.
//
// Usage: passes SEEDS
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <random>

#include "refiner.h"
#include "sampler.h"
#include "transformer.h"

using namespace unmask;
using Floats = std::vector<float>;

namespace {

std::mt19937 generator;
int seed;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::printf("seed %d: wrong %s\n", seed, what);
  std::exit(1);
}

int between(int low, int high) { return low + generator() % (high - low + 1); }

Floats uniform(size_t count, float bound = 1) {
  Floats values(count);
  for (float& value : values) value = bound * (generator() * 0x1p-31f - 1);
  return values;
}

class Network {
 public:
  explicit Network(Machine& machine) : machine_(machine), format_(static_cast<Format>(seed % 3)) {
    const int hidden = between(1, 100), kv_heads = between(1, 2), head_dim = between(2, 40);
    shape = {hidden, kv_heads * between(1, 3), kv_heads, head_dim, 1e-5f, uniform(between(0, head_dim / 2)), 1, 0.1f,
             9};
    const int attended = shape.heads * head_dim, rank = between(1, 40), width = between(1, 70);
    for (int index = 0; index < 2; ++index) {
      const float* head_norm = between(0, 1) ? kept(head_dim) : nullptr;
      layers.push_back({kept(hidden),
                        matrix(shape.qkv_width(), hidden),
                        head_norm,
                        head_norm,
                        matrix(hidden, attended),
                        kept(hidden),
                        mlp(between(1, 70)),
                        Adapter{matrix(rank, attended), matrix(hidden, rank)},
                        {}});
    }
    const int groups = between(1, 3), size = between(2, 3), open = between(1, groups), count = groups * size;
    Experts experts{matrix(count, hidden), kept(count), {}, between(1, open * size), groups, open, 2.5f};
    while (experts.count() < count) experts.mlps.push_back(mlp(width));
    layers[between(0, 1)].experts = experts;
  }

  // The last layer's output for rows in one pass, on a cache of its own.
  Floats run(Machine& machine, const Batch& batch, Floats x) const {
    const bool half = format_ != Format::kFloat32;
    Floats cache(batch.pages.size() * layers.size() * shape.kv_heads * head_elements(shape.head_dim) / (1 + half));
    Transformer transformer(machine, shape, layers, {cache.data(), std::ssize(batch.pages), half});
    Floats states(x.size()), kv = uniform(batch.rows.size() * layers.size() * 2 * shape.kv_heads * shape.head_dim);
    const int32_t first_layer[] = {0}, sources[] = {1, kPage + 3};
    transformer.inject(batch, kv.data());
    transformer.forward(batch, x.data(), first_layer, states.data());
    transformer.move(batch.pages, sources, 0);
    return x;
  }

  RefinerWeights refiner(std::span<const int32_t> shortlist) {
    const int width = shape.hidden, guesses = between(1, 3), lengths = between(1, 5);
    return {
        .width = width,
        .guesses = guesses,
        .lengths = lengths,
        .by_length = kept(guesses * lengths * width),
        .by_probability = kept(guesses * width),
        .path = matrix(width, 3 * width),
        .steps = {{kept(width), mlp(between(1, 70))}},
        .norm = {kept(width), 1e-6f},
        .gate = matrix(width + guesses + 2, width),
        .head = matrix(shortlist.size(), width),
        .shortlist = shortlist,
    };
  }

  Shape shape;
  std::vector<Layer> layers;

 private:
  float* kept(size_t count, float bound = 1) { return floats_.emplace_back(uniform(count, bound)).data(); }

  Mlp mlp(int width) { return {matrix(2 * width, shape.hidden), matrix(shape.hidden, width)}; }

  Matrix matrix(int outputs, int inputs) {
    const int count = pieces(outputs, kTile);
    const float* weights = kept(count * kTile * inputs, 0.3f);
    const float* bias = between(0, 1) ? kept(count * kTile) : nullptr;
    if (format_ == Format::kFloat32) return {format_, weights, nullptr, bias, count, inputs};
    uint8_t* tiles = bytes_.emplace_back(count * pieces(inputs, kGroup) * group_bytes(format_)).data();
    float* scales = kept(count * kTile);
    pack(machine_, weights, count, inputs, format_, tiles, scales);
    return {format_, tiles, scales, bias, count, inputs};
  }

  Machine& machine_;
  Format format_;
  std::deque<Floats> floats_;
  std::deque<std::vector<uint8_t>> bytes_;
};

// Causal, full or tree attention.
std::vector<Row> random_sequence(int table) {
  std::vector<Row> rows;
  const int kind = between(0, 2), count = between(1, 40), adapted = between(0, 1) * kAdapted;
  for (int at = 0; at < count; ++at) {
    const uint64_t ancestors = kind == 2 ? (at ? rows[between(0, at - 1)].tree_mask : 0) | uint64_t{1} << at : 0;
    rows.push_back({at, at, kind == 0 ? at + 1 : kind == 1 ? count : 0, ancestors, table, adapted});
  }
  return rows;
}

// One sequence alone on one thread, then between two others, of which one is all NaNs, and with some rows wanting no
// logits.
void check_pass(Machine& alone, Machine& crowd) {
  const Network network(crowd);
  const int hidden = network.shape.hidden;
  std::vector<int32_t> pages(6);
  std::iota(pages.begin(), pages.end(), 0);
  const std::vector<Row> own = random_sequence(2), after = random_sequence(4);
  const Floats own_x = uniform(own.size() * hidden), wanted = network.run(alone, {own, pages}, own_x);

  std::vector<Row> rows = random_sequence(0);
  const size_t first = rows.size();
  rows.insert(rows.end(), own.begin(), own.end());
  rows.insert(rows.end(), after.begin(), after.end());
  for (Row& row : rows) row.marks += between(0, 1) * kNoLogits;
  Floats x = uniform(rows.size() * hidden);
  std::fill_n(x.begin(), first * hidden, NAN);
  std::copy(own_x.begin(), own_x.end(), &x[first * hidden]);
  std::shuffle(pages.begin(), pages.end(), generator);
  const Floats got = network.run(crowd, {rows, pages}, x);
  for (size_t at = 0; at < wanted.size(); ++at) {
    expect(rows[first + at / hidden].marks & kNoLogits || got[first * hidden + at] == wanted[at], "bits in a crowd");
  }
}

// A candidate's probabilities are at most one in all, and the same alone as among others.
void check_refiner(Machine& machine) {
  Network network(machine);
  std::vector<int32_t> shortlist(between(1, 70));
  std::iota(shortlist.begin(), shortlist.end(), 0);
  Refiner refiner(machine, network.refiner(shortlist));
  const int width = network.shape.hidden, named = between(1, shortlist.size());
  const Floats slot = uniform(width), memory = uniform(width);
  std::vector<Candidate> candidates(between(1, 9));
  std::deque<Floats> embedded;
  for (Candidate& candidate : candidates) {
    for (int left = between(0, refiner.weights().guesses); left > 0; --left) {
      candidate.guesses.push_back({30 * left, between(0, refiner.weights().lengths - 1), 0.2f});
    }
    candidate.memory = between(0, 1) ? memory.data() : nullptr;
    candidate.embedded = embedded.emplace_back(uniform((1 + candidate.guesses.size()) * width)).data();
  }
  const auto lists = refiner.refine(slot.data(), candidates, named, Floats(candidates.size() * width).data());
  for (size_t row = 0; row < candidates.size(); ++row) {
    const auto alone = refiner.refine(slot.data(), {&candidates[row], 1}, named, Floats(width).data())[0];
    const auto same = [](Prediction a, Prediction b) { return a.token == b.token && a.probability == b.probability; };
    expect(std::ranges::equal(alone, lists[row], same), "probabilities in a crowd");
    float total = 0;
    for (const Prediction& own : alone) total += own.probability;
    expect(total >= 0 && total < 1.001f, "sum of probabilities");
  }
}

void check_sampler(const Kernels& kernels) {
  const auto one_of = [](std::initializer_list<float> values) { return values.begin()[generator() % values.size()]; };
  Sampler sampler(kernels);
  for (int trial = 0; trial < 50; ++trial) {
    Floats logits = uniform(between(1, 70), one_of({0, 5, 1e30f}));
    std::vector<uint8_t> allowed(logits.size());
    for (uint8_t& flag : allowed) flag = between(0, 3) > 0;
    restrict_to(logits, allowed.data());
    if (trial % 10 == 0) logits[generator() % logits.size()] = one_of({NAN, INFINITY});
    const bool usable = std::all_of(logits.begin(), logits.end(), [](float logit) { return logit < INFINITY; }) &&
                        std::count(allowed.begin(), allowed.end(), 1);

    std::vector<int32_t> ranked(between(1, logits.size()));
    sampler.rank(logits, ranked, Floats(ranked.size()).data());
    const Draw draw{one_of({0, 1e-6f, 0.7f, 1e30f}),
                    between(0, 80),
                    one_of({0, 0.5f, 1}),
                    one_of({0, 0.1f, 1}),
                    trial % 2 == 0,
                    generator()};
    const int token = sampler.pick(logits, draw).token;
    expect(usable ? token >= 0 && allowed[token] : token == -1, "pick");
  }
}

// Jobs that follow each other at once, and jobs that must wake the workers.
void check_pool(Pool& pool) {
  for (int job = 0; job < 200; ++job) {
    if (job % 100 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(between(1, 4)));
    std::vector<int> runs(between(0, 9));
    pool.run(runs.size(), [&](int task, int) {
      if (job % 50 == 1 && task == 3) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      ++runs[task];
    });
    expect(std::count(runs.begin(), runs.end(), 1) == std::ssize(runs), "count of a task's runs");
  }
}

}  // namespace

int main(int, char** arguments) {
  for (seed = 0; seed < std::atoi(arguments[1]); ++seed) {
    generator.seed(seed);
    Machine alone(KERNELS, 1), crowd(KERNELS, between(2, 4));
    check_pass(alone, crowd);
    check_refiner(crowd);
    check_sampler(KERNELS);
    check_pool(crowd.pool);
  }
  std::printf("%s: %d seeds hold\n", KERNELS.name, seed);
}
