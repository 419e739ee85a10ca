// Checks every kernel of one table, named by -DKERNELS, against a slow twin. Needs no Python, so it can run under
// an emulator.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "kernels/kernels.h"

using namespace unmask;
using Floats = std::vector<float>;

namespace {

const Kernels& kernels = KERNELS;
std::mt19937 generator(1);
long checks = 0;

void expect(bool holds, const char* what) {
  ++checks;
  if (holds) return;
  std::printf("%s: wrong %s\n", kernels.name, what);
  std::exit(1);
}

void expect_near(double got, double wanted, double tolerance, const char* what) {
  expect(std::abs(got - wanted) <= tolerance, what);
}

Floats gaussian(size_t count, float spread = 1) {
  std::normal_distribution<float> normal(0, spread);
  Floats values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

double dot(const float* a, const float* b, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += static_cast<double>(a[i]) * b[i];
  return sum;
}

// A row that the rotation turns into `pattern`, repeated.
Floats rotating_into(const Floats& pattern, int count) {
  Floats row(count);
  for (int i = 0; i < count; ++i) {
    for (int j = 0; j < kGroup; ++j) {
      row[i] += (std::popcount(static_cast<unsigned>(i % kGroup & j)) % 2 ? -1 : 1) * pattern[j % pattern.size()];
    }
  }
  return row;
}

// The int8 tile that an int4 one stands for.
std::vector<uint8_t> expanded(const std::vector<uint8_t>& tile, int groups) {
  std::vector<uint8_t> codes;
  for (int panel = 0; panel < 2; ++panel) {
    for (int group = 0; group < groups; ++group) {
      Int4Group packed;
      std::memcpy(&packed, &tile[(2 * group + panel) * sizeof packed], sizeof packed);
      for (int at = 0; at < kPanelGroupBytes; ++at) {
        const int line = at / (4 * kPanel), output = at / 4 % kPanel;
        const Int4Group::Grid grid = packed.grids[output][at % 4 / 2];
        const int code = grid.base + grid.step * (packed.levels[line / 2][output][at % 4] >> line % 2 * 4 & 15);
        expect(grid.step <= kLongestStep && code <= UINT8_MAX, "range of an int4 code");
        codes.push_back(code);
      }
    }
  }
  return codes;
}

// Returns the root mean square of the quantised products' errors, over that of the products.
double check_product(Format format, const Floats& weights, const Floats& x, int inputs) {
  const int rows = x.size() / inputs, groups = pieces(inputs, kGroup);
  std::vector<uint8_t> tile(groups * group_bytes(format));
  std::vector<Group> codes(rows * groups);
  Floats scales(kTile), out(rows * kTile), alone(kTile);
  for (int c = 0; c < kTile; ++c) {
    scales[c] = kernels.quantise_weights(&weights[c * inputs], inputs, format, tile.data(), c);
  }
  for (int r = 0; r < rows; ++r) kernels.quantise_activations(&x[r * inputs], inputs, &codes[r * groups]);
  kernels.multiply(
      {format, tile.data(), scales.data(), nullptr, codes.data(), rows, inputs, Emit::kStore, out.data(), kTile}, 0);
  const auto check_schedule = [&](Format stored, Schedule schedule) {
    Floats other(out.size());
    kernels.multiply(
        {stored, tile.data(), scales.data(), nullptr, codes.data(), rows, inputs, Emit::kStore, other.data(), kTile,
         schedule},
        0);
    expect(other == out, "bits with another schedule");
  };
  if (format == Format::kInt4) {
    check_schedule(format, Schedule::kExpanded);
    tile = expanded(tile, groups);
  }
  check_schedule(Format::kInt8, Schedule::kUnaided);
  check_schedule(Format::kInt8, Schedule::kAhead);

  double errors = 0, sizes = 0;
  for (int r = 0; r < rows; ++r) {
    for (int c = 0; c < kTile; ++c) {
      const uint8_t* panel = &tile[c / kPanel * groups * kPanelGroupBytes + c % kPanel * 4];
      double sum = 0;
      for (int i = 0; i < groups * kGroup; ++i) {
        const Group& group = codes[r * groups + i / kGroup];
        sum += 1.0 * (panel[i / 4 * kPanel * 4 + i % 4] - kCodeOffset) * group.codes[i % kGroup] * group.scale;
      }
      const float *w = &weights[c * inputs], *row = &x[r * inputs];
      const double lengths = std::sqrt(dot(w, w, inputs) * dot(row, row, inputs)), exact = dot(w, row, inputs);
      expect_near(out[r * kTile + c], sum * scales[c], 2e-6 * lengths, "integer sum");
      expect_near(out[r * kTile + c], exact, (format == Format::kInt4 ? 0.08 : 0.02) * lengths, "quantised product");
      errors += std::pow(out[r * kTile + c] - exact, 2);
      sizes += exact * exact;
    }
    const Group* row = &codes[r * groups];
    kernels.multiply(
        {Format::kInt8, tile.data(), scales.data(), nullptr, row, 1, inputs, Emit::kStore, alone.data(), kTile}, 0);
    expect(std::equal(alone.begin(), alone.end(), &out[r * kTile]), "bits for a row alone");
  }
  return std::sqrt(errors / sizes);
}

void check_quantised_products(Format format) {
  for (int rows = 1; rows <= 33; ++rows) {
    const int inputs = rows % 2 ? 64 * (1 + rows % 5) : 9 * rows;
    check_product(format, gaussian(kTile * inputs), gaussian(rows * inputs), inputs);
  }
  // Weights parallel to the activations are the worst case for 16-bit lanes.
  for (const int period : {1, 2, 3, 4, 8, 16, 32, 64}) {
    for (const int burst : {1, 2, 64}) {
      Floats pattern(period), weights, x;
      std::fill_n(pattern.begin(), std::min(burst, period), 1);
      for (int c = 0; c < kTile; ++c) {
        for (const float value : rotating_into(pattern, 128)) weights.push_back(c % 2 ? value : -value);
      }
      check_product(format, weights, Floats(weights.begin(), weights.begin() + 2 * 128), 128);
    }
  }
  check_product(format, gaussian(kTile * 64), Floats(64), 64);
  check_product(format, Floats(kTile * 64), gaussian(64), 64);
  check_product(format, gaussian(kTile * 64), gaussian(259 * 64), 64);  // more rows than are summed at once

  // Several stretches of inputs. Q4_0, of as many bits, misses Gaussian weights by 8.6%.
  const double error = check_product(format, gaussian(kTile * 1100), gaussian(40 * 1100), 1100);
  expect(error < (format == Format::kInt4 ? 0.08 : 0.02), "size of the rounding error");

  std::vector<uint8_t> tile(2 * group_bytes(format));
  for (const float broken : {NAN, INFINITY}) {
    Floats weights = gaussian(128);
    weights[3] = broken;
    expect(!std::isfinite(kernels.quantise_weights(weights.data(), 128, format, tile.data(), 0)), "scale of a NaN");
  }
}

void check_float_products() {
  for (const Emit emit : {Emit::kStore, Emit::kAdd, Emit::kSwiGlu}) {
    for (int rows = 1; rows <= 11; ++rows) {
      const int inputs = 7 * rows, width = (emit == Emit::kSwiGlu ? kPanel : kTile) - rows + 1;
      const Floats tile = gaussian(inputs * kTile), bias = gaussian(kTile), x = gaussian(rows * inputs);
      const Floats before = gaussian(rows * width);
      Floats out = before;
      kernels.multiply(
          {Format::kFloat32, tile.data(), nullptr, bias.data(), x.data(), rows, inputs, emit, out.data(), width}, 0);
      for (int at = 0; at < rows * width; ++at) {
        const auto column = [&](int c) {
          double sum = bias[c];
          for (int i = 0; i < inputs; ++i) sum += 1.0 * tile[i * kTile + c] * x[at / width * inputs + i];
          return sum;
        };
        double wanted = column(at % width) + (emit == Emit::kAdd ? before[at] : 0);
        if (emit == Emit::kSwiGlu) wanted *= column(at % width + kPanel) / (1 + std::exp(-wanted));
        expect_near(out[at], wanted, 2e-4 * (1 + std::abs(wanted)), "float product");
      }
    }
  }
}

void check_rows() {
  for (const int count : {1, 5, 16, 100, 1001}) {
    Floats x = gaussian(count, 8), weight = gaussian(count), out(count);
    kernels.rms_norm(x.data(), weight.data(), 1e-5f, count, out.data());
    const double size = std::sqrt(dot(x.data(), x.data(), count) / count + 1e-5);
    for (int i = 0; i < count; ++i) expect_near(out[i], x[i] / size * weight[i], 1e-5, "norm");

    x.push_back(-INFINITY);  // a banned token
    const float largest = kernels.largest(x.data(), count + 1);
    expect(largest == *std::max_element(x.begin(), x.end()), "maximum");
    double total = 0, weighted = 0;
    for (int i = 0; i < count; ++i) {
      const double z = (x[i] - largest) * 0.5;
      total += std::exp(z);
      weighted += z * std::exp(z);
    }
    const SoftmaxSums sums = kernels.softmax_sums(x.data(), count + 1, largest, 0.5f);
    expect_near(sums.total, total, 2e-6 * total, "softmax total");
    expect_near(sums.weighted, weighted, 1e-5 * total, "softmax entropy");
  }
}

float rounded_to_half(float x) {
  const float last_place = std::ldexp(1.0f, std::max(std::ilogb(x), -14) - 10);
  return std::clamp(std::nearbyint(x / last_place) * last_place, -65504.0f, 65504.0f);
}

// A tree's rows must match the twin, and bit for bit the same row with its ancestors stored contiguously.
void check_attention(int head_dim, int past, int heads, bool half) {
  constexpr int kNodes = 11;
  const int32_t pages[] = {3, 0, 2, 1};
  const int width = round_up(head_dim, kTile);
  std::vector<uint32_t> storage(4 * head_elements(head_dim), 0xffffffff);  // stale NaNs must never be read
  const HeadCache cache{storage.data(), static_cast<size_t>(head_elements(head_dim)), pages, head_dim, half};
  Floats keys = gaussian((past + kNodes) * head_dim), values = gaussian(keys.size());
  values[0] = 1e6f;
  values[1] = 3e-6f;
  const Floats queries = gaussian(kNodes * heads * head_dim, 0.3f);
  const auto store = [&](int slot, int source) {
    kernels.store(cache, slot, &keys[source * head_dim], &values[source * head_dim]);
  };
  for (int slot = 0; slot < past + kNodes; ++slot) store(slot, slot);

  std::vector<Row> rows;
  for (int node = 0; node < kNodes; ++node) {
    rows.push_back({0, past + node, past, (node ? rows[generator() % node].tree_mask : 0) | uint64_t{1} << node, 0});
  }
  Floats scores(kNodes * heads * 4 * kPage), out(kNodes * heads * width), alone(heads * width);
  kernels.attend({cache, rows.data(), kNodes, heads, queries.data(), scores.data(), out.data()});

  const auto cached = [&](float x) { return half ? rounded_to_half(x) : x; };
  for (int node = 0; node < kNodes; ++node) {
    std::vector<int> visible;
    for (int slot = 0; slot < past + kNodes; ++slot) {
      if (slot < past || rows[node].tree_mask >> (slot - past) & 1) visible.push_back(slot);
    }
    for (int slot = past; slot < std::ssize(visible); ++slot) store(slot, visible[slot]);
    const Row causal{0, 0, std::ssize(visible), 0, 0};
    kernels.attend({cache, &causal, 1, heads, &queries[node * heads * head_dim], scores.data(), alone.data()});

    for (int head = 0; head < heads; ++head) {
      const int query = node * heads + head;
      std::vector<double> mixed(head_dim), size(head_dim);
      double total = 0;
      for (const int slot : visible) {
        double score = 0;
        for (int i = 0; i < head_dim; ++i)
          score += 1.0 * queries[query * head_dim + i] * cached(keys[slot * head_dim + i]);
        total += std::exp(score);
        for (int i = 0; i < head_dim; ++i) {
          mixed[i] += std::exp(score) * cached(values[slot * head_dim + i]);
          size[i] += std::exp(score) * std::abs(cached(values[slot * head_dim + i]));
        }
      }
      for (int i = 0; i < head_dim; ++i) {
        expect_near(out[query * width + i], mixed[i] / total, 2e-5 * size[i] / total, "attention");
        expect(out[query * width + i] == alone[head * width + i], "bits for a node of a tree");
      }
    }
  }
}

}  // namespace

int main() {
  check_quantised_products(Format::kInt8);
  check_quantised_products(Format::kInt4);
  check_float_products();
  check_rows();
  for (const int head_dim : {6, 32, 80}) {
    for (const int past : {0, 13, 29, 64, 100}) {
      for (const bool half : {false, true}) check_attention(head_dim, past, 1 + past % 3, half);
    }
  }
  bool supported = false;
  for (const Kernels* const* table = supported_kernels(); *table; ++table) supported |= *table == &kernels;
  std::printf("%s: %ld checks hold; %s\n", kernels.name, checks, supported ? "supported" : "not supported");
}
