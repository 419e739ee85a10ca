// Seeded random networks and ragged passes through the whole core, for the sanitizers to watch. Every array is exactly
// as large as it must be. A row must keep its bits whatever its neighbours, its marks and the number of threads.
//
// Usage: passes SEEDS
#include <algorithm>
#include <bit>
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

constexpr int kStates = 6;

class Network {
 public:
  explicit Network(Machine& machine, bool recurrent = false)
      : machine_(machine), format_(static_cast<Format>(seed % 3)) {
    shape = {between(1, 100), 1e-5f, {}, {0.1f, 9}, between(0, 1) == 1, between(0, 1) * between(1, 40)};
    const int hidden = shape.hidden, rank = between(1, 40);
    for (int index = 0; index < 3; ++index) {
      Layer& layer = layers.emplace_back(Layer{kept(hidden), {}, attention(), {}, kept(hidden), mlp(between(1, 70))});
      if (recurrent && index == seed % 3) layer.mixer = delta_rule();
      const int mixed = std::visit([](const auto& own) { return own.mixed(); }, layer.mixer);
      layer.in = matrix(std::visit([](const auto& own) { return own.projected(); }, layer.mixer), hidden);
      layer.out = matrix(hidden, mixed);
      layer.adapter = {matrix(rank, mixed), matrix(hidden, rank)};
      if (between(0, 1)) layer.after_mixer_norm = layer.after_mlp_norm = kept(hidden);
      if (between(0, 1)) layer.experts = experts(layer.after_mlp_norm != nullptr);
      if (const int width = shape.layer_embedding) {
        layer.embedding = {matrix(width, hidden), matrix(hidden, width), kept(hidden)};
      }
      layer.scale = between(0, 1) ? 1 : 0.9f;
    }
  }

  // On caches of its own.
  Transformer open(Machine& machine, int pages) {
    std::vector<Layer> own = layers;
    const bool half = format_ != Format::kFloat32;
    for (Layer& layer : own) {
      if (auto* rule = std::get_if<DeltaRule>(&layer.mixer)) {
        rule->states = {kept(kStates * rule->state_elements(), 0), kStates, rule->state_elements()};
        continue;
      }
      SelfAttention& attention = std::get<SelfAttention>(layer.mixer);
      const size_t stride = attention.kv_heads * head_elements(attention.head_dim);
      attention.cache = {kept(pages * stride / (1 + half), 0), pages, stride, half};
    }
    return {machine, shape, own};
  }

  // The last layer's output. Each row's input to the layers is made from its own x.
  Floats run(Transformer& transformer, const Batch& batch, Floats x, Floats* record = nullptr) const {
    const size_t width = layers.size() * shape.layer_embedding;
    Floats states(x.size()), embeddings(batch.rows.size() * width), unwanted;
    for (size_t at = 0; at < embeddings.size(); ++at)
      embeddings[at] = x[at / width * shape.hidden + at % width % shape.hidden];
    if (!record) record = &unwanted;
    record->resize(std::ranges::count_if(batch.rows, &Row::tree_mask) * transformer.record_width());
    const int32_t first_layer[] = {0};
    transformer.forward(batch, {x.data(), first_layer, states.data(), embeddings.data(), record->data()});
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

  SelfAttention attention() {
    const int kv_heads = between(1, 2), head_dim = between(2, 40);
    const float* norm = between(0, 1) ? kept(head_dim) : nullptr;
    shape.ropes.push_back({uniform(between(0, head_dim / 2)), 1});
    return {
        .heads = kv_heads * between(1, 3),
        .kv_heads = kv_heads,
        .head_dim = head_dim,
        .cache = {},
        .scale = 0.3f,
        .rope = static_cast<int>(shape.ropes.size()) - 1,
        .query_norm = norm,
        .key_norm = norm,
        .value_norm = between(0, 1) == 1,
        .window = between(0, 1) * between(1, between(1, 40)),
        .kv = static_cast<Kv>(between(0, 2)),
        .gated = between(0, 1) == 1,
    };
  }

  DeltaRule delta_rule() {
    const int key_heads = between(1, 2), heads = key_heads * between(1, 2), value_dim = between(1, 40);
    DeltaRule rule{key_heads, heads, between(1, 20), value_dim, between(1, 4), matrix(2 * heads, shape.hidden)};
    float* rates = kept(heads);
    std::transform(rates, rates + heads, rates, [](float rate) { return std::abs(rate); });
    rule.convolution = kept(rule.taps * rule.channels());
    rule.decay_shifts = kept(heads);
    rule.decay_rates = rates;
    rule.norm = kept(value_dim);
    return rule;
  }

  Experts experts(bool apart) {
    const int groups = between(1, 3), size = between(2, 3), open = between(1, groups), count = groups * size;
    const int hidden = shape.hidden, width = between(1, 70);
    const float* preferences = between(0, 1) ? kept(count) : nullptr;
    Experts experts{matrix(count, hidden), preferences, {}, between(1, open * size), groups, open, 2.5f, seed % 2 == 0};
    while (experts.count() < count) experts.mlps.push_back(mlp(width));
    if (between(0, 1)) experts.mlp_gate = matrix(1, hidden);
    if (apart) experts.apart = {kept(hidden), kept(hidden), kept(hidden), kept(hidden), kept(count)};
    return experts;
  }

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

// Causal, tree or full attention. A recurrent layer takes only the first two.
std::vector<Row> random_sequence(int table, bool recurrent) {
  std::vector<Row> rows;
  const int kind = between(0, recurrent ? 1 : 2), count = between(1, 40), adapted = between(0, 1) * kAdapted;
  for (int at = 0; at < count; ++at) {
    const uint64_t ancestors = kind == 1 ? (at ? rows[between(0, at - 1)].tree_mask : 0) | uint64_t{1} << at : 0;
    const int position = ancestors ? std::popcount(ancestors) - 1 : at;
    rows.push_back({position, at, kind == 0 ? at + 1 : kind == 2 ? count : 0, ancestors, table, adapted, position + 1});
  }
  return rows;
}

// One sequence alone on one thread, then between two others, of which one is all NaNs, and with some rows wanting no
// logits.
void check_pass(Machine& alone, Machine& crowd) {
  const bool recurrent = between(0, 1);
  Network network(crowd, recurrent);
  Transformer lone = network.open(alone, 6), shared = network.open(crowd, 6);
  const StateMove states[] = {{0, 1}, {2, 3}, {4, 4}};
  const int hidden = network.shape.hidden;
  std::vector<int32_t> pages(6);
  std::iota(pages.begin(), pages.end(), 0);
  const std::vector<Row> own = random_sequence(2, recurrent), after = random_sequence(4, recurrent);
  const Floats own_x = uniform(own.size() * hidden),
               wanted = network.run(lone, {own, pages, pages, {states, 1}}, own_x);

  std::vector<Row> rows = random_sequence(0, recurrent);
  const size_t first = rows.size();
  rows.insert(rows.end(), own.begin(), own.end());
  rows.insert(rows.end(), after.begin(), after.end());
  for (Row& row : rows) row.marks += between(0, 1) * kNoLogits;
  Floats x = uniform(rows.size() * hidden);
  std::fill_n(x.begin(), first * hidden, NAN);
  std::copy(own_x.begin(), own_x.end(), &x[first * hidden]);
  std::shuffle(pages.begin(), pages.end(), generator);
  const Floats got = network.run(shared, {rows, pages, pages, states}, x);
  for (size_t at = 0; at < wanted.size(); ++at) {
    expect(rows[first + at / hidden].marks & kNoLogits || got[first * hidden + at] == wanted[at], "bits in a crowd");
  }
  if (!recurrent) shared.inject({rows, pages}, uniform(rows.size() * shared.kv_width()).data());
}

// A text in one pass, and again with its middle as one path of a tree, which is then kept.
void check_tree(Machine& machine) {
  Network network(machine, true);
  const int hidden = network.shape.hidden, start = between(0, 70), depth = between(1, 12), length = start + depth + 1;
  const int32_t pages[] = {3, 0, 2, 1};
  const StateMove states{0, 1}, onward{1, 1}, replayed{start ? 1 : 0, 1};
  std::vector<Row> text;
  for (int at = 0; at < length; ++at) text.push_back({at, at, at + 1, 0, 0, 0, at + 1});
  const Floats x = uniform(length * hidden);
  Transformer whole = network.open(machine, 4), drafted = network.open(machine, 4);
  const Floats wanted = network.run(whole, {text, pages, pages, {&states, 1}}, x);

  std::vector<Row> rows(text.begin(), text.begin() + start);
  std::vector<int32_t> path;
  Floats tree_x(x.begin(), x.begin() + start * hidden), record, kept;
  for (uint64_t ancestors = 0; std::ssize(path) < depth;) {
    const int slot = rows.size(), position = start + path.size();
    const bool right = between(0, 1) || slot - start > 30;
    rows.push_back({position, slot, start, ancestors | uint64_t{1} << (slot - start), 0, 0, position + 1});
    const Floats own = right ? Floats(&x[position * hidden], &x[(position + 1) * hidden]) : uniform(hidden);
    tree_x.insert(tree_x.end(), own.begin(), own.end());
    if (right) ancestors = rows.back().tree_mask;
    if (right) path.push_back(slot);
  }
  const Floats got = network.run(drafted, {rows, pages, pages, {&states, 1}}, tree_x, &record);
  for (int step = 0; step < depth; ++step) {
    const float* own = &got[path[step] * hidden];
    expect(std::equal(own, own + hidden, &wanted[(start + step) * hidden]), "bits in a tree");
    const auto recorded = record.begin() + (path[step] - start) * drafted.record_width();
    kept.insert(kept.end(), recorded, recorded + drafted.record_width());
  }
  drafted.move({{}, pages}, path, start);
  drafted.replay(kept.data(), depth, replayed);
  const Floats last =
      network.run(drafted, {{&text.back(), 1}, pages, pages, {&onward, 1}}, Floats(x.end() - hidden, x.end()));
  expect(std::equal(last.begin(), last.end(), wanted.end() - hidden), "bits after a tree");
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
    check_tree(crowd);
    check_refiner(crowd);
    check_sampler(KERNELS);
    check_pool(crowd.pool);
  }
  std::printf("%s: %d seeds hold\n", KERNELS.name, seed);
}
