// The whole interface of the native engine, which runs a Tesseral model in float32 with neither Python nor torch.
// python.cpp and the LAMMPS pair style are its two users. Start reading its inside at engine.cpp.

#pragma once
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace mlip {

constexpr std::string_view MAGIC = "MLIPPOT\n";  // with which a potential file begins

struct Edge {
  float direction[3], length;  // from an atom to its neighbour, Å
  int neighbor;
  float gradient[3];  // of the energy, by the edge's vector
};

// Writes an edge at `end`, and returns the new end, which is beyond it only if it is shorter than the cutoff.
// The engine later turns its vector and its square into a direction and a length.
inline Edge *with_edge(Edge *end, double x, double y, double z, int neighbor, double cutoff) {
  const double square = x * x + y * y + z * z;
  *end = {{float(x), float(y), float(z)}, float(square), neighbor, {}};
  return end + (square < cutoff * cutoff);
}

// The atoms of some frames, and after them any ghosts: copies of atoms that serve only as neighbours.
struct Atoms {
  int owned = 0, all = 0;
  const int *kinds = nullptr;            // [all]: a place in `symbols`, or -1 for an atom that is left out
  const int64_t *frames = nullptr;       // [owned], or null where there is one frame
  const int64_t *frame_sizes = nullptr;  // [frames], on all ranks together

  // The second calls `with_edge` for each candidate that is not left out. Several threads call these at once.
  virtual int candidates(int atom) const = 0;
  virtual Edge *list_edges(int atom, double cutoff, Edge *end) const = 0;
  // Gives each ghost its owner's row of `rows` [all, width]. The width is even.
  virtual void fill_ghosts(float * /* rows */, int /* width */) {}
};

// Where each result begins in an atom's row. A virial is 3 x 3, and those of all atoms sum to the energy's derivative
// by a strain. That of an edge goes to the neighbour. In FLUX, atom j has the sum over i of (r_j - r_i) dE_i/dr_j.
enum Column { ENERGY = 0, FORCE = 1, VIRIAL = 4, FLUX = 13, END = 22 };

struct Results {       // in eV and Å. The engine adds to what is there; an owner must then add up its ghosts' rows
  double *atoms;       // [all, columns]
  int columns;         // VIRIAL, FLUX or END: the first that is not wanted
  double *virials;     // [frames, 9]
  float *descriptors;  // [owned, width], or null
};

class Engine {
 public:
  std::vector<std::string> symbols;
  std::vector<double> masses;
  std::string conditions;  // the head, charge and spin, as words for the comment line of an XYZ file
  double cutoff = 0;
  int width = 0;
  bool has_uncertainty = false;

  // Reads the content of a potential file, or throws a std::runtime_error that says what is wrong with it.
  static std::unique_ptr<Engine> open(std::string_view content);
  virtual ~Engine() = default;
  // The results do not depend on the number of threads. An engine takes one call at a time.
  virtual void compute(Atoms &atoms, const Results &results, int threads) = 0;
  // Returns what an atom adds to the energy of a frame when it is far from all others.
  virtual double lone_energy(int kind) = 0;
  // Returns the expected length of an atom's force error in eV/Å, from its descriptors and its whole force.
  virtual double uncertainty(int kind, const float *descriptors, const double *force) const = 0;
};

}  // namespace mlip
