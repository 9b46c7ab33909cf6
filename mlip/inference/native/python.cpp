// The engine as functions of C, which engine.py calls. It takes frames with a half neighbour list, as `Batch` has.

#include <numeric>

#include "engine.h"

namespace {

struct Frames final : mlip::Atoms {
  struct Image {
    int atom, a, b, c;  // the last three count cells
  };
  std::unique_ptr<mlip::Engine> engine;
  const double (*positions)[3] = nullptr, (*cells)[3][3] = nullptr;
  std::vector<int64_t> starts;  // of each atom's images
  std::vector<Image> images;

  int candidates(int atom) const override { return starts[atom + 1] - starts[atom]; }

  mlip::Edge *list_edges(int atom, double cutoff, mlip::Edge *end) const override {
    const auto &cell = cells[frames[atom]];
    for (const Image *image = images.data() + starts[atom]; image < images.data() + starts[atom + 1]; image++) {
      const auto part = [&](int axis) {
        const double offset = image->a * cell[0][axis] + image->b * cell[1][axis] + image->c * cell[2][axis];
        return positions[image->atom][axis] - positions[atom][axis] + offset;
      };
      end = mlip::with_edge(end, part(0), part(1), part(2), image->atom, cutoff);
    }
    return end;
  }
};

// Returns null, or the message of what was thrown.
template <class Work> const char *failure_of(Work work) {
  static thread_local std::string message;
  try {
    return work(), nullptr;
  } catch (const std::exception &error) {
    return (message = error.what()).c_str();
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

const char *mlip_open(Frames **made, const char *content, int64_t size) {
  return failure_of([&] {
    auto engine = mlip::Engine::open({content, size_t(size)});
    (*made = new Frames)->engine = std::move(engine);
  });
}

void mlip_close(Frames *own) { delete own; }

// Keeps a neighbour list for the calls that follow: `ends` [2, pairs] and `shifts` [pairs, 3].
const char *mlip_list(Frames *own, int64_t atoms, int64_t pairs, const int64_t *ends, const int64_t (*shifts)[3]) {
  return failure_of([&] {
    own->owned = own->all = atoms;
    own->starts.assign(atoms + 1, 0), own->images.resize(2 * pairs);
    for (int64_t n = 0; n < 2 * pairs; n++) own->starts[ends[n]]++;
    std::partial_sum(own->starts.begin(), own->starts.end(), own->starts.begin());
    for (int64_t n = pairs; n--;) {
      const int first = ends[n], second = ends[pairs + n], a = shifts[n][0], b = shifts[n][1], c = shifts[n][2];
      own->images[--own->starts[first]] = {second, a, b, c};
      own->images[--own->starts[second]] = {first, -a, -b, -c};
    }
  });
}

const char *mlip_compute(Frames *own, const int *kinds, const int64_t *frames, const int64_t *sizes,
                         const double (*positions)[3], const double (*cells)[3][3], double *results, int64_t columns,
                         double *virials, float *descriptors, int64_t threads) {
  own->kinds = kinds, own->frames = frames, own->frame_sizes = sizes, own->positions = positions, own->cells = cells;
  return failure_of([&] { own->engine->compute(*own, {results, int(columns), virials, descriptors}, threads); });
}
}
