// `pair_style mlip`. It runs a potential in the native engine. Under `mlip lammps` it can also ask pair.py to read a
// model, and for a model that must run in torch, it hands each rank's atoms and neighbours to pair.py.

#include "atom.h"
#include "comm.h"
#include "command.h"
#include "compute.h"
#include "domain.h"
#include "error.h"
#include "fix.h"
#include "force.h"
#include "input.h"
#include "lammps.h"
#include "library.h"
#include "memory.h"
#include "modify.h"
#include "neigh_list.h"
#include "neighbor.h"
#include "pair.h"
#include "timer.h"
#include "update.h"
#ifndef LAMMPS_DATE  // such as 20250722
#include "version.h"
#define LAMMPS_DATE utils::date2num(LAMMPS_VERSION)
#endif

#include "engine.h"
#include "vectors.h"

#include <fstream>
#include <map>
#include <numeric>
#include <set>
#include <sstream>

using namespace LAMMPS_NS;

namespace {

#include "checks.h"

enum Event { SETTINGS, COEFFICIENTS, INITIALISE, COMPUTE, DESTROY };
constexpr int COLUMNS_AT_ONCE = 512;        // of an exchange with the ghosts
constexpr double KCAL_PER_MOL = 23.060549;  // in an eV, as LAMMPS has it

struct Call {  // as in pair.py
  int64_t event, step, total, owned, all, slots, columns, words, exclusions, watches;
  const char *const *arguments;
  const double *positions, *box;
  const int *types, *periodic, *neighbors;
  double *results, *virial, *uncertainties;
  // Python sets these. `potential` is the content of a potential file, where the engine is to get a new one.
  double cutoff;
  const char *conditions, *potential;
  int64_t potential_size, threads;
};

// It is null in a plugin. It returns null, or an exit status as one digit and then a message.
const char *(*callback)(void *, Call *);
std::string failure;
std::set<class PairMLIP *> pair_styles;  // all that there are

// If any rank has a fault, all stop here, with the first one's. `status` is the exit status of `mlip lammps`.
void agree(LAMMPS *lmp, const std::string &fault, char status = '2') {
  int mine = fault.empty() ? lmp->comm->nprocs : lmp->comm->me, first;
  MPI_Allreduce(&mine, &first, 1, MPI_INT, MPI_MIN, lmp->world);
  if (first == lmp->comm->nprocs) return;
  (failure = status + fault).resize(4000);
  MPI_Bcast(&failure[0], failure.size(), MPI_CHAR, first, lmp->world);
  lmp->error->all(FLERR, std::string(failure.c_str() + 1));
}

void note_commands(LAMMPS *lmp) {
  Noted<Fix>::intercept(*lmp->modify->fix_map, {"gcmc", "widom"});
  Noted<Compute>::intercept(*lmp->modify->compute_map, {"heat/flux"});
}

std::string with_home(const std::string &path) {
  return path.rfind("~/", 0) == 0 && std::getenv("HOME") ? std::getenv("HOME") + path.substr(1) : path;
}

class PairMLIP : public Pair, mlip::Atoms {
 public:
  std::vector<double> uncertainties;  // of the owned atoms, while a fix watches them
  Words symbols;                      // by type
  std::string conditions;

  explicit PairMLIP(LAMMPS *lmp) : Pair(lmp) {
    single_enable = 0;
    restartinfo = 0;  // so that a restart file cannot be run on without naming the style again
    one_coeff = 1;
    no_virial_fdotr_compute = 1;
    centroidstressflag = CENTROID_AVAIL;
    comm_forward = comm_reverse = comm_reverse_off = COLUMNS_AT_ONCE;
    pair_styles.insert(this);
    note_commands(lmp);  // again, after a `clear`
  }

  ~PairMLIP() override {
    pair_styles.erase(this);
    if (Call call{DESTROY}; callback) callback(this, &call);
    memory->destroy(setflag), memory->destroy(cutsq);
  }

  void settings(int count, char **words) override {
    style = Words(words, words + count);
    if (callback) ask(Call{SETTINGS}, style);
  }

  void coeff(int count, char **words) override {
    // A line of a data file's `Pair Coeffs`, as `fix external` leaves them.
    if (count <= 3 && utils::is_integer(words[0]) && utils::is_double(words[count - 1])) return;
    const std::string units = update->unit_style;
    if ((units != "metal" && units != "real") || domain->dimension != 3)
      agree(lmp, "the script has `units " + units + "`; use `units metal` or `units real`, and `dimension 3`");
    unit = units == "real" ? KCAL_PER_MOL : 1;
    const int types = atom->ntypes;
    symbols = Words(words + std::max(count - types - 1, 0), words + count);
    std::string path;  // LAMMPS parts a variable's value at its spaces
    for (int n = 2; n < count - types; n++) path += (n > 2 ? " " : "") + std::string(words[n]);
    engine.reset();
    is_exported = !callback || utils::strmatch(path, "\\.mlip$");
    if (is_exported) agree(lmp, read(path, Words(words, words + count)));
    if (!is_exported) cutoff = ask(Call{COEFFICIENTS}, Words(words, words + count)).cutoff;
    if (!std::exchange(allocated, 1)) {
      memory->create(setflag, types + 1, types + 1, "pair:setflag");
      memory->create(cutsq, types + 1, types + 1, "pair:cutsq");
    }
    for (int i = 1; i <= types; i++)
      for (int j = 1; j <= types; j++) setflag[i][j] = symbols[i] != "NULL" && symbols[j] != "NULL";
  }

  void init_style() override {
    std::vector<Words> commands;
    Noted<Fix>::collect(modify->get_fix_list(), commands);
    Noted<Compute>::collect(modify->get_compute_list(), commands);
    watches = modify->get_fix_by_style("^mlip/watch").size(), threads = comm->nthreads;
    if (callback && !is_exported) prepare_by_python(commands);
    for (const Words &words : commands) agree(lmp, inexact_flux(words, *modify));
    if (engine) prepare_engine(commands);
    // At exactly zero, LAMMPS would leave bonded atoms out of the list, and the model would not see them.
    for (int n = 1; n <= 3 && atom->molecular != Atom::ATOMIC; n++)
      if (force->special_lj[n] == 0 && force->special_coul[n] == 0) force->special_lj[n] = 1e-100;
    neighbor->add_request(this, NeighConst::REQ_FULL);
  }

  double init_one(int, int) override { return cutoff; }

  void compute(int eflag, int vflag) override {
    if (num_tally_compute) error->all(FLERR, "pair_style mlip has no energies by pair for a tally compute");
    ev_init(eflag, vflag);
    owned = atom->nlocal, all = owned + atom->nghost;
    // In torch only a model of one layer may be asked for its heat flux, and then its virials serve for that.
    const int columns = cvflag_atom && engine ? mlip::END : vflag_atom || cvflag_atom ? mlip::FLUX : mlip::VIRIAL;
    double total_virial[9] = {}, checksum = 0;
    results.assign(size_t(all) * columns, 0.0), uncertainties.assign(watches ? owned : 0, 0.0);
    find_present();
    engine ? run_engine(columns, total_virial) : run_python(columns, total_virial);
    exchange(results.data(), columns, false);  // which holds with `newton off` too

    constexpr int ORDER[9] = {0, 4, 8, 1, 2, 5, 3, 6, 7}, TRANSPOSED[6] = {0, 4, 8, 3, 6, 7};
    const auto symmetric = [&](const double *matrix, int n) {
      return unit * (matrix[ORDER[n]] + matrix[TRANSPOSED[n]]) / 2;
    };
    for (int n = 0; n < 6 && vflag_global; n++) virial[n] -= symmetric(total_virial, n);
    for (int i = 0; i < owned; i++) {
      const double *mine = &results[size_t(i) * columns], *force = mine + mlip::FORCE;
      const double energy = unit * mine[0] - (engine ? origins[present_types[i]] : 0);
      checksum += energy + force[0] + force[1] + force[2];
      if (eflag_global) eng_vdwl += energy;
      if (eflag_atom) eatom[i] += energy;
      for (int n = 0; n < 3; n++) atom->f[i][n] += unit * force[n];
      for (int n = 0; n < 6 && vflag_atom; n++) vatom[i][n] -= symmetric(mine + mlip::VIRIAL, n);
      for (int n = 0; n < 9 && cvflag_atom; n++) cvatom[i][n] -= unit * mine[columns - 9 + ORDER[n]];
      if (engine && watches && kinds[i] >= 0)
        uncertainties[i] = engine->uncertainty(kinds[i], &descriptors[size_t(i) * engine->width], force);
    }
    const char *fault =
        std::isfinite(checksum) ? "" : "the forces at step {} are not finite; look for atoms that overlap";
    agree(lmp, fmt::format(fault, update->ntimestep), '1');
  }

  // `values` is [all, columns]. Forward, each ghost gets its owner's row; backward, each owner adds its ghosts'.
  // LAMMPS sends doubles, so floats travel two to a column.
  void exchange(double *values, int columns, bool is_forward, bool are_floats = false) {
    in_floats = are_floats;
    stride = columns;
    for (int first = 0; first < columns; first += COLUMNS_AT_ONCE) {
      exchanged = values + first;
      width = std::min(COLUMNS_AT_ONCE, columns - first);
      is_forward ? comm->forward_comm(this, width) : comm->reverse_comm(this, width);
    }
  }

  int pack_forward_comm(int count, int *atoms, double *buffer, int, int *) override {
    for (int n = 0; n < count; n++) std::copy_n(row(atoms[n]), width, buffer + n * width);
    return count * width;
  }

  void unpack_forward_comm(int count, int first, double *buffer) override {
    for (int n = 0; n < count; n++) std::copy_n(buffer + n * width, width, row(first + n));
  }

  int pack_reverse_comm(int count, int first, double *buffer) override {
    for (int n = 0; n < count; n++) std::copy_n(row(first + n), width, buffer + n * width);
    return count * width;
  }

  void unpack_reverse_comm(int count, int *atoms, double *buffer) override {
    for (int n = 0; n < count; n++)
      in_floats ? add<float>(buffer + n * width, row(atoms[n])) : add<double>(buffer + n * width, row(atoms[n]));
  }

 private:
  Words style;
  std::unique_ptr<mlip::Engine> engine;  // null for a model that runs in torch
  double cutoff = 0, unit = 1, *exchanged = nullptr;
  int width = 0, stride = 0, watches = 0, threads = 1;
  int64_t total = 0;
  bool in_floats = false, is_exported = false;
  std::vector<int> neighbors, present_types, present_kinds, kind_of_type;
  std::vector<double> results, origins;  // the latter by type: what is taken from an atom's energy
  std::vector<float> descriptors;

  double *row(int index) { return exchanged + size_t(index) * stride; }

  template <class Number> void add(const double *from, double *to) {
    for (size_t n = 0; n < width * sizeof(double) / sizeof(Number); n++) ((Number *)to)[n] += ((const Number *)from)[n];
  }

  Call ask(Call call, const Words &words = {}) {
    std::vector<const char *> arguments;
    for (const std::string &word : words) arguments.push_back(word.c_str());
    call.words = words.size(), call.arguments = arguments.data();
    const char *answer = callback(this, &call);
    agree(lmp, answer ? answer + 1 : "", answer ? *answer : 0);
    return call;
  }

  // These two return what is wrong, or nothing.
  std::string read(const std::string &path, const Words &words) {
    const std::string found = utils::get_potential_file_path(with_home(path));
    if (path.empty() || words[0] != "*" || words[1] != "*" || (found.empty() && words.size() > symbols.size() + 2))
      return fmt::format(
          "this must be `pair_coeff * * FILE` and then a chemical symbol for each of the {} atom "
          "type(s), in the order of the types",
          atom->ntypes);
    std::ifstream file(found, std::ios::binary);
    std::string start(mlip::MAGIC.size(), 0);
    std::ostringstream rest;
    if (found.empty() || !file) return "the potential " + path + " does not exist, or cannot be read";
    if (file.read(start.data(), start.size()) && start == mlip::MAGIC) rest << file.rdbuf();  // another may be huge
    return open(start + rest.str(), path);
  }

  std::string open(std::string_view content, const std::string &name) {
    try {
      engine = mlip::Engine::open(content);
    } catch (const std::exception &fault) {
      return name + " " + fault.what();
    }
    const Words &known = engine->symbols;
    cutoff = engine->cutoff, conditions = engine->conditions, kind_of_type.assign(symbols.size(), -1);
    for (size_t type = 1; type < symbols.size(); type++) {
      if (symbols[type] == "NULL") continue;
      kind_of_type[type] = std::find(known.begin(), known.end(), symbols[type]) - known.begin();
      if (kind_of_type[type] == int(known.size()))
        return "pair_coeff has " + symbols[type] + ", which the model does not know; it knows " +
            utils::join_words(known, " ");
    }
    return "";
  }

  void prepare_by_python(const std::vector<Words> &commands) {
    Call call{INITIALISE};
    Words lines;
    for (const Words &words : commands) lines.push_back(utils::join_words(words, " "));
    call.watches = watches, call.exclusions = neighbor->nex_type + neighbor->nex_mol;  // of some pairs only
    for (int n = 0; n < neighbor->nex_group; n++) call.exclusions += neighbor->ex1_group[n] && neighbor->ex2_group[n];
    call = ask(call, lines);
    conditions = call.conditions, threads = call.threads;
    if (call.potential) agree(lmp, open({call.potential, size_t(call.potential_size)}, "the model"));
  }

  void prepare_engine(const std::vector<Words> &commands) {
    const Words from_atoms{"origin", "atoms"};
    const bool counts_from_atoms =
        std::search(style.begin(), style.end(), from_atoms.begin(), from_atoms.end()) != style.end();
    if (is_exported && style.size() != 2 * counts_from_atoms)
      agree(lmp,
            "a potential file takes `pair_style mlip [origin atoms]`; give a head, charge or spin to `mlip export`");
    if (watches && !engine->has_uncertainty)
      agree(lmp, "fix mlip/watch needs an uncertainty; add one with `mlip calibrate`, and export the model again");
    std::vector<double> lone_energies;
    for (const int kind : kind_of_type) lone_energies.push_back(kind < 0 ? 0 : unit * engine->lone_energy(kind));
    origins.assign(lone_energies.size(), 0);
    if (counts_from_atoms) origins.swap(lone_energies);
    agree(lmp, wrong_mass(*atom, *engine, kind_of_type));
    for (const Words &words : commands) agree(lmp, spoilt_insertions(words, lone_energies, force->boltz));
  }

  void run_engine(int columns, double *total_virial) {
    present_kinds.resize(all), descriptors.resize(watches ? size_t(owned) * engine->width : 0);
    for (int i = 0; i < all; i++) present_kinds[i] = kind_of_type[present_types[i]];
    kinds = present_kinds.data(), frame_sizes = &total;
    try {
      engine->compute(*this, {results.data(), columns, total_virial, watches ? descriptors.data() : nullptr}, threads);
    } catch (const std::bad_alloc &) {
      error->one(FLERR, "pair_style mlip has no memory (bad_alloc); use more nodes");
    }
  }

  int candidates(int i) const override { return list->numneigh[i]; }

  mlip::Edge *list_edges(int i, double, mlip::Edge *end) const override {
    double **x = atom->x;
    for (int n = 0; n < list->numneigh[i]; n++)
      if (const int j = list->firstneigh[i][n] & NEIGHMASK; present_types[j])
        end = mlip::with_edge(end, x[j][0] - x[i][0], x[j][1] - x[i][1], x[j][2] - x[i][2], j, cutoff);
    return end;
  }

  void fill_ghosts(float *rows, int floats) override { exchange(reinterpret_cast<double *>(rows), floats / 2, true); }

  void run_python(int columns, double *total_virial) {
    Call call{COMPUTE, update->ntimestep, total, owned, all, list_neighbors(), columns};
    call.positions = all ? atom->x[0] : nullptr, call.box = domain->h, call.periodic = domain->periodicity;
    call.types = present_types.data(), call.neighbors = neighbors.data(), call.watches = watches;
    call.results = results.data(), call.virial = total_virial, call.uncertainties = uncertainties.data();
    ask(call);
  }

  // Gives the type 0 to each atom that the model must not count: one of another style, or one that is excluded from
  // every list, which is how `fix gcmc` tries a deletion. Counts the others, on all ranks.
  void find_present() {
    int excluded_groups = 0;  // the group 0 is `all`
    for (int n = 0; n < neighbor->nex_group; n++) {
      if (neighbor->ex1_group[n] == 0) excluded_groups |= neighbor->ex2_bit[n];
      if (neighbor->ex2_group[n] == 0) excluded_groups |= neighbor->ex1_bit[n];
    }
    std::vector<bool> has_partner(atom->ntypes + 1);
    for (int i = 1; i <= atom->ntypes; i++)
      for (int j = 1; j <= atom->ntypes; j++)
        if (setflag[i][j] && !(neighbor->nex_type && neighbor->ex_type[i][j])) has_partner[i] = true;

    present_types.assign(atom->nlocal + atom->nghost, 0);
    const auto admit = [&](int i) {
      return present_types[i] = has_partner[atom->type[i]] && !(atom->mask[i] & excluded_groups) ? atom->type[i] : 0;
    };
    int64_t mine = 0;
    for (int n = 0; n < list->inum; n++) mine += admit(list->ilist[n]) != 0;
    for (int i = atom->nlocal; i < atom->nlocal + atom->nghost; i++) admit(i);
    MPI_Allreduce(&mine, &total, 1, MPI_LONG_LONG, MPI_SUM, world);
  }

  // Those within the cutoff, as [owned, slots]. An unused slot holds the number of all atoms.
  int list_neighbors() {
    std::vector<std::vector<int>> rows(owned);
    std::vector<mlip::Edge> edges;
    size_t slots = 1;
    for (int i = 0; i < owned; i++) {
      if (!present_types[i]) continue;
      mlip::grow(edges, candidates(i));
      for (auto edge = edges.data(), end = list_edges(i, cutoff, edge); edge < end; edge++)
        rows[i].push_back(edge->neighbor);
      slots = std::max(slots, rows[i].size());
    }
    neighbors.assign(owned * slots, all);
    for (int i = 0; i < owned; i++) std::copy(rows[i].begin(), rows[i].end(), &neighbors[i * slots]);
    return slots;
  }
};

#include "fix_watch.h"

}  // namespace

#include "entry_points.h"
