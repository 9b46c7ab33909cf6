// The order of the engine's work. Each sweep takes one block over all atoms, tile by tile, and threads share the tiles.
//
// Between sweeps an atom keeps only its features, what it sent, and the derivative by its messages. A backward sweep
// works the rest out again, which saves half the memory, unless the atoms are so few that all of it fits the cache.
//
// The heat flux needs the sum over i of (r_i - r_j) dE_i/dr_j for each atom j (Langer et al., Phys. Rev. B 108,
// L100302). So for each axis the backward sweeps are repeated with every energy E_i weighted by that coordinate of r_i,
// counted from the atom at hand. This "moment" of a derivative changes by the edge's coordinate with each edge it
// crosses.

#include "engine.h"

#include <atomic>
#include <future>
#include <utility>
#include <sstream>

#include "atoms.h"

namespace mlip {
namespace {

constexpr int NO_AXIS = -1;        // stands for the plain derivatives, where an axis stands for their moments
constexpr size_t CACHE = 1 << 24;  // bytes
constexpr int TILES_A_THREAD = 8;  // at least, or starting it would cost more than it saves

template <int MAX_L> class EngineOf : public Engine {
  static constexpr int COMPONENTS = Sphere<MAX_L>::COMPONENTS;

 public:
  explicit EngineOf(Arrays &arrays) : file(arrays) {
    std::istringstream words(file.text("symbols"));
    for (std::string word; words >> word;) symbols.push_back(word);
    masses = file.take("masses", kinds), conditions = file.text("conditions");
    cutoff = tables.cutoff, width = tables.width, has_uncertainty = !errors.scales.empty();
    for (int b = 0; b < layers; b++) {
      const std::string name = "blocks." + std::to_string(b) + ".";
      blocks.emplace_back(new Block{file, name, MAX_L + 1, width, b ? int(tables.whole) : 0, b == 0, b == layers - 1});
    }
    scalars = blocks[0]->features.read(file, "scalars", kinds), readout = blocks[0]->features.read(file, "readout");
    Arrays::require(symbols.size() == kinds && file.empty(), "it holds other arrays or symbols than it should");
  }

  double uncertainty(int kind, const float *descriptors, const double *force) const override {
    return errors.of(kind, descriptors, force);
  }

  double lone_energy(int kind) override {
    struct : Atoms {
      int candidates(int) const override { return 0; }
      Edge *list_edges(int, double, Edge *end) const override { return end; }
    } lone;
    const int64_t many = INT64_MAX;
    double found[VIRIAL] = {}, virial[9] = {};
    lone.owned = lone.all = 1, lone.kinds = &kind, lone.frame_sizes = &many;
    compute(lone, {found, VIRIAL, virial, nullptr}, 1);
    return found[ENERGY];
  }

  void compute(Atoms &given, const Results &wanted, int most_threads) override {
    atoms = &given, results = &wanted;
    make_room(most_threads);
    list_edges();
    for (int b = 0; b < layers - 1; b++) {
      sweep([&](Worker &worker, Tile &tile) { forward(worker, tile, b); });
      atoms->fill_ghosts(floats(kept[b + 1].sent.data()), sent_row * LANES);
    }
    for (int axis = NO_AXIS; axis < (results->columns > FLUX && layers > 1 ? 3 : 0); axis++) {
      for (int b = layers - 1 - (axis != NO_AXIS); b >= 0; b--) {  // in the last block, all moments are zero
        sweep([&](Worker &worker, Tile &tile) { backward(worker, tile, b, axis); });
        if (b) atoms->fill_ghosts(floats(kept[b].derivatives(axis).data()), sent_row * LANES);
      }
      for (Tile &tile : tiles) {
        if (axis == NO_AXIS) add_virials(tile);
        pull(tile, axis == NO_AXIS ? FORCE : FLUX + 3 * axis);
      }
    }
  }

 private:
  Arrays &file;  // only while it is read
  const size_t kinds = file.number("kinds", 1, 118);
  const int layers = file.number("layers", 1, 1000);
  Tables tables{file,
                kinds,
                size_t(file.number("width", 1, 1 << 16)),
                size_t(file.number("whole", 0, 1 << 16)),
                size_t(layers),
                file.number("cutoff", 1e-3, 1000)};
  const Binding binding{file, kinds};
  const Repulsion repulsion{file, kinds, tables.cutoff};
  const Uncertainty errors{file, kinds, tables.width};
  const float density_scale = file.number("density_scale");
  const size_t size = tables.vectors, row = COMPONENTS * size, sent_row = COMPONENTS * tables.later;  // in vectors
  std::vector<std::unique_ptr<Block>> blocks;
  Vecs scalars, readout;

  struct Kept {  // for a later block, from sweep to sweep
    Vecs entering, sent, by_messages, moments;
    Vecs &derivatives(int axis) { return axis == NO_AXIS ? by_messages : moments; }
  };
  struct Worker {  // what a thread needs for a tile
    EdgeWork<MAX_L> edges;
    AtomWork<MAX_L> atoms;
    Vecs messages, features;
    std::vector<Edge> listed = {};
    float dampings[Tile::MOST] = {};
  };
  Atoms *atoms = nullptr;
  const Results *results = nullptr;
  int threads = 1;
  std::vector<Worker> workers;
  std::vector<Tile> tiles;
  std::vector<AtomWork<MAX_L>> remembered;  // by tile and block, for all but the last; if `remembers`
  bool remembers = false;
  std::vector<Kept> kept = std::vector<Kept>(layers);
  std::vector<float> all_sums, all_by_sums;

  Sums *sums(const Tile &tile) { return reinterpret_cast<Sums *>(all_sums.data()) + tile.first; }
  Sums *by_sums(const Tile &tile) { return reinterpret_cast<Sums *>(all_by_sums.data()) + tile.first; }
  double *results_of(int atom) const { return results->atoms + size_t(atom) * results->columns; }
  int64_t frame_of(int atom) const { return atoms->frames ? atoms->frames[atom] : 0; }

  void make_room(int most_threads) {
    const size_t owned = atoms->owned, all = atoms->all;
    tiles.resize((owned + Tile::MOST - 1) / Tile::MOST);
    threads = std::max(1, std::min<int>(most_threads, tiles.size() / TILES_A_THREAD));
    while (int(workers.size()) < threads)
      workers.push_back(
          {EdgeWork<MAX_L>(tables), AtomWork<MAX_L>(width), Vecs(Tile::MOST * sent_row), Vecs(Tile::MOST * row)});
    remembers = 6 * owned * (layers - 1) * row * sizeof(Vec) < CACHE;
    while (remembers && remembered.size() < tiles.size() * (layers - 1)) remembered.emplace_back(width);
    grow(all_sums, owned * SUMS), grow(all_by_sums, owned * SUMS);
    for (int b = 1; b < layers; b++) {
      grow(kept[b].entering, owned * row), grow(kept[b].sent, all * sent_row),
          grow(kept[b].by_messages, all * sent_row);
      if (results->columns > FLUX && b < layers - 1) grow(kept[b].moments, all * sent_row);
    }
  }

  template <class Work> void sweep(Work work) {
    std::atomic<size_t> next{0};
    const auto take_tiles = [&](int thread) {  // a few at a time, since tiles that follow each other share neighbours
      for (size_t first; (first = next.fetch_add(4)) < tiles.size();)
        for (size_t n = first; n < std::min(first + 4, tiles.size()); n++) work(workers[thread], tiles[n]);
    };
    std::vector<std::future<void>> others;
    for (int thread = 1; thread < threads; thread++)
      others.push_back(std::async(std::launch::async, take_tiles, thread));
    take_tiles(0);
    for (auto &other : others) other.get();
  }

  template <class Work> static void each_edge(Tile &tile, Work work) {
    for (int n = 0; n < tile.atoms; n++)
      for (int e = tile.starts[n]; e < tile.starts[n + 1]; e++) work(tile.first + n, tile.edges[e]);
  }

  void list_edges() {
    sweep([&](Worker &worker, Tile &tile) {
      tile.first = (&tile - tiles.data()) * Tile::MOST, tile.atoms = std::min(Tile::MOST, atoms->owned - tile.first);
      for (int n = 0, atom = tile.first; n < tile.atoms; n++, atom++) {
        tile.starts[n + 1] = tile.starts[n];
        if (atoms->kinds[atom] < 0) continue;
        grow(worker.listed, tile.starts[n] + atoms->candidates(atom));
        tile.starts[n + 1] =
            atoms->list_edges(atom, cutoff, worker.listed.data() + tile.starts[n]) - worker.listed.data();
      }
      tile.edges.assign(worker.listed.begin(), worker.listed.begin() + tile.starts[tile.atoms]);
      for (Edge &edge : tile.edges) {
        const float inverse = 1 / (edge.length = std::sqrt(edge.length));
        for (float &part : edge.direction) part *= inverse;
      }
      each_edge(tile, [&](int atom, Edge &edge) { add_repulsion(atom, edge); });
    });
    std::vector<char> occurs(kinds * kinds);
    const int *of_atoms = atoms->kinds;
    for (Tile &tile : tiles)
      each_edge(tile, [&](int atom, Edge &edge) { occurs[of_atoms[atom] * kinds + of_atoms[edge.neighbor]] = true; });
    tables.provide(occurs);
  }

  // Takes a tile through a block, up to its update. The slopes are for a backward sweep, which may find it `is_done`.
  template <bool SLOPES> AtomWork<MAX_L> &receive(Worker &worker, Tile &tile, int b, bool is_done) {
    auto &work = remembers && b < layers - 1 ? remembered[tile.first / Tile::MOST * (layers - 1) + b] : worker.atoms;
    worker.edges.template look_up<SLOPES>(b, blocks[b]->sends_only_vectors());
    if (b) {
      worker.edges.gather_features(kept[b].sent.data(), worker.messages.data());
    } else if (!is_done) {
      worker.edges.gather_elements(worker.messages.data(), sums(tile));
      std::fill(worker.features.begin(), worker.features.end(), Vec{});
      for (int n = 0; n < tile.atoms; n++)
        std::copy_n(&scalars[std::max(atoms->kinds[tile.first + n], 0) * size], size, &worker.features[n * row]);
    }
    for (int n = 0; n < tile.atoms; n++) worker.dampings[n] = 1 / std::sqrt(1 + density_scale * sums(tile)[n][DENSITY]);
    const Vec *entering = b ? &kept[b].entering[tile.first * row] : worker.features.data();
    if (!is_done) work.forward(*blocks[b], tile.atoms, entering, worker.messages.data(), worker.dampings);
    return work;
  }

  void forward(Worker &worker, Tile &tile, int b) {
    Vec *leaving = &kept[b + 1].entering[tile.first * row];
    worker.edges.begin(tile, atoms->kinds);
    receive<false>(worker, tile, b, false).output(*blocks[b], leaving);
    blocks[b + 1]->source.forward(leaving, &kept[b + 1].sent[tile.first * sent_row], tile.atoms);
  }

  void backward(Worker &worker, Tile &tile, int b, int axis) {
    // The derivative by the features takes the place of those that entered the last block.
    Vec *by_features = layers > 1 ? &kept.back().entering[tile.first * row] : worker.features.data();
    Vec *by_messages = b ? &kept[b].derivatives(axis)[tile.first * sent_row] : worker.messages.data();
    worker.edges.begin(tile, atoms->kinds);
    worker.edges.clear_derivatives();
    if (axis != NO_AXIS && b == layers - 2) clear(tile, by_features);
    if (axis != NO_AXIS && b < layers - 2) send_back(worker, tile, b + 1, kept[b + 1].moments, NO_AXIS, by_features);
    if (b < layers - 1) send_back(worker, tile, b + 1, kept[b + 1].by_messages, axis, by_features);
    auto &work = receive<true>(worker, tile, b, remembers && b < layers - 1 && axis == NO_AXIS);
    if (b == layers - 1) read_out(worker, tile, by_features);
    float by_dampings[Tile::MOST];
    work.backward(*blocks[b], by_features, by_messages, worker.dampings, by_dampings);
    for (int n = 0; n < tile.atoms; n++)
      by_sums(tile)[n][DENSITY] -= by_dampings[n] * std::pow(worker.dampings[n], 3.f) * density_scale / 2;
    worker.edges.by_directions(by_messages, blocks[b]->messages.vectors);
    worker.edges.by_weights(by_messages, blocks[b]->messages.vectors, by_sums(tile), b ? kept[b].sent.data() : nullptr);
    worker.edges.finish();
  }

  void clear(Tile &tile, Vec *by_features) {
    std::fill_n(by_features, tile.atoms * row, Vec{});
    std::memset(by_sums(tile), 0, tile.atoms * sizeof(Sums));
  }

  // Adds what a tile's atoms owe to having sent in block b. With an axis, each edge counts by that coordinate.
  void send_back(Worker &worker, Tile &tile, int b, const Vecs &all_by_messages, int axis, Vec *by_features) {
    worker.edges.template look_up<false>(b, blocks[b]->sends_only_vectors());
    if (axis != NO_AXIS) worker.edges.scale_by_coordinate(axis);
    worker.edges.gather_features(all_by_messages.data(), worker.messages.data());
    worker.edges.by_directions(&kept[b].sent[tile.first * sent_row], tables.later);
    blocks[b]->source.backward(worker.messages.data(), by_features, tile.atoms, true);
  }

  // Adds the atoms' energies to the results, and begins the derivatives.
  void read_out(Worker &worker, Tile &tile, Vec *by_features) {
    clear(tile, by_features);
    for (int n = 0, atom = tile.first; n < tile.atoms; n++, atom++) {
      Vec *own = by_features + n * row, total = {};
      float by_output = 0;
      worker.atoms.descriptors(n, own);
      for (size_t v = 0; v < size; v++) total += own[v] * readout[v];
      if (const int kind = atoms->kinds[atom]; kind >= 0) {
        if (results->descriptors) std::copy_n(floats(own), width, results->descriptors + size_t(atom) * width);
        const int64_t among = atoms->frame_sizes[frame_of(atom)];
        results_of(atom)[ENERGY] += binding.energy(kind, among, sum(total), sums(tile)[n], by_output, by_sums(tile)[n]);
      }
      for (size_t v = 0; v < size; v++) own[v] = by_output * readout[v];
    }
  }

  void add_repulsion(int atom, Edge &edge) const {
    const int kind = atoms->kinds[atom], other = atoms->kinds[edge.neighbor];
    if (edge.length >= repulsion.end(kind, other)) return;
    const double step = 1e-5 * edge.length;
    const double rise =
        repulsion.half(kind, other, edge.length + step) - repulsion.half(kind, other, edge.length - step);
    results_of(atom)[ENERGY] += repulsion.half(kind, other, edge.length);
    for (int axis = 0; axis < 3; axis++) edge.gradient[axis] += rise / (2 * step) * edge.direction[axis];
  }

  // Moves the edges' gradients to their two atoms, as forces at this column.
  void pull(Tile &tile, int column) const {
    for (int n = 0; n < tile.atoms; n++) {
      double own[3] = {};
      for (int e = tile.starts[n]; e < tile.starts[n + 1]; e++)
        UNROLLED_FOR (int axis = 0; axis < 3; axis++) {
          const double gradient = std::exchange(tile.edges[e].gradient[axis], 0);
          own[axis] += gradient, results_of(tile.edges[e].neighbor)[column + axis] -= gradient;
        }
      for (int axis = 0; axis < 3; axis++) results_of(tile.first + n)[column + axis] += own[axis];
    }
  }

  void add_virials(Tile &tile) const {
    for (int n = 0; n < tile.atoms; n++) {
      float own[9] = {};
      for (int e = tile.starts[n]; e < tile.starts[n + 1]; e++) {
        const Edge &edge = tile.edges[e];
        float virial[9];
        UNROLLED_FOR (int k = 0; k < 9; k++)
          own[k] += virial[k] = edge.length * edge.direction[k / 3] * edge.gradient[k % 3];
        for (int column = VIRIAL; column < results->columns; column += 9)
          UNROLLED_FOR (int k = 0; k < 9; k++) results_of(edge.neighbor)[column + k] += virial[k];
      }
      for (int k = 0; k < 9; k++) results->virials[9 * frame_of(tile.first + n) + k] += own[k];
    }
  }
};

}  // namespace

std::unique_ptr<Engine> Engine::open(std::string_view content) {
  Arrays file(content);
  const int max_l = file.number("max_l", 1, 3);
  if (max_l == 1) return std::make_unique<EngineOf<1>>(file);
  if (max_l == 2) return std::make_unique<EngineOf<2>>(file);
  return std::make_unique<EngineOf<3>>(file);
}

}  // namespace mlip
