// The part of `pair_style mlip` that must be a LAMMPS class. It hands each rank's atoms and neighbours to pair.py, and
// tallies what comes back. pair.py also compiles it against the LAMMPS at hand.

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
#include "memory.h"
#include "modify.h"
#include "neigh_list.h"
#include "neighbor.h"
#include "pair.h"
#include "timer.h"
#include "update.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

using namespace LAMMPS_NS;

namespace {

enum Event { SETTINGS, COEFFICIENTS, INITIALISE, COMPUTE, DESTROY, SAVE };
constexpr int COLUMNS_AT_ONCE = 256;    // of an exchange with the ghosts

struct Call {    // as in pair.py
  int64_t event, step, total, owned, all, slots, columns, words, exclusions, watches;
  char **arguments;
  const double *positions, *box;
  const int *types, *periodic, *neighbors;
  double *results, *virial, *cutoff, *uncertainties;
};

// Returns null, or an exit status as one digit and then a message.
const char *(*callback)(void *, Call *);
std::string failure;
std::set<class PairMLIP *> pair_styles;    // all that there are

Call with_words(Event event, int count, char **words)
{
  Call call{event};
  call.words = count;
  call.arguments = words;
  return call;
}

// If any rank fails, all stop here, with the first one's message.
void ask_python(LAMMPS *lmp, void *pair, Call call)
{
  const char *answer = callback(pair, &call);
  int mine = answer ? lmp->comm->me : lmp->comm->nprocs, first;
  MPI_Allreduce(&mine, &first, 1, MPI_INT, MPI_MIN, lmp->world);
  if (first == lmp->comm->nprocs) return;
  failure = answer ? answer : "";
  failure.resize(4000);
  MPI_Bcast(&failure[0], failure.size(), MPI_CHAR, first, lmp->world);
  lmp->error->all(FLERR, std::string(failure.c_str() + 1));
}

// LAMMPS does not tell a pair style what a fix or a compute was given. So for the styles that checks.py looks at,
// `note` stands before LAMMPS's own constructor.
template <class Made> struct Noted {
  using Creator = Made *(*) (LAMMPS *, int, char **);
  static inline std::map<std::string, Creator> creators;    // by style
  static inline std::map<std::string, std::string> lines;    // by ID and style

  static Made *note(LAMMPS *lmp, int count, char **words)
  {
    std::string &line = lines[std::string(words[0]) + " " + words[2]] = "";
    for (int n = 0; n < count; n++) line += std::string(words[n]) + " ";
    return creators.at(words[2])(lmp, count, words);
  }

  static void intercept(std::map<std::string, Creator> &known, std::initializer_list<const char *> styles)
  {
    for (const char *style : styles)
      if (known.count(style) && known[style] != note) creators[style] = std::exchange(known[style], note);
  }

  static void collect(const std::vector<Made *> &defined, std::vector<char *> &found)
  {
    for (const Made *one : defined)
      if (auto line = lines.find(std::string(one->id) + " " + one->style); line != lines.end())
        found.push_back(line->second.data());
  }
};

class PairMLIP : public Pair {
 public:
  std::vector<double> uncertainties;    // of the owned atoms, while a fix watches them

  explicit PairMLIP(LAMMPS *lmp) : Pair(lmp)
  {
    single_enable = 0;
    restartinfo = 0;    // so that a restart file cannot be run on without naming the style again
    one_coeff = 1;
    no_virial_fdotr_compute = 1;
    centroidstressflag = CENTROID_AVAIL;
    comm_forward = comm_reverse = comm_reverse_off = COLUMNS_AT_ONCE;
    pair_styles.insert(this);
  }

  ~PairMLIP() override
  {
    pair_styles.erase(this);
    Call call{DESTROY};
    callback(this, &call);
    if (allocated) {
      memory->destroy(setflag);
      memory->destroy(cutsq);
    }
  }

  void settings(int count, char **words) override { ask(with_words(SETTINGS, count, words)); }

  void coeff(int count, char **words) override
  {
    // A line of a data file's `Pair Coeffs`, as `fix external` leaves them.
    if (count <= 3 && utils::is_integer(words[0]) && utils::is_double(words[count - 1])) return;
    ask(with_words(COEFFICIENTS, count, words));
    const int types = atom->ntypes;
    char **symbols = words + count - types - 1;
    if (!allocated) {
      memory->create(setflag, types + 1, types + 1, "pair:setflag");
      memory->create(cutsq, types + 1, types + 1, "pair:cutsq");
      allocated = 1;
    }
    for (int i = 1; i <= types; i++)
      for (int j = 1; j <= types; j++)
        setflag[i][j] = symbols[i] != std::string("NULL") && symbols[j] != std::string("NULL");
  }

  void init_style() override
  {
    std::vector<char *> lines;
    Noted<Fix>::collect(modify->get_fix_list(), lines);
    Noted<Compute>::collect(modify->get_compute_list(), lines);
    Call call = with_words(INITIALISE, lines.size(), lines.data());
    call.exclusions = neighbor->nex_type + neighbor->nex_mol;    // of some pairs only
    for (int n = 0; n < neighbor->nex_group; n++) call.exclusions += neighbor->ex1_group[n] && neighbor->ex2_group[n];
    call.watches = watches = modify->get_fix_by_style("^mlip/watch").size();
    ask(call);
    // At exactly zero, LAMMPS would leave bonded atoms out of the list, and the model would not see them.
    for (int n = 1; n <= 3 && atom->molecular != Atom::ATOMIC; n++)
      if (force->special_lj[n] == 0 && force->special_coul[n] == 0) force->special_lj[n] = 1e-100;
    neighbor->add_request(this, NeighConst::REQ_FULL);
  }

  double init_one(int, int) override { return cutoff; }

  void compute(int eflag, int vflag) override
  {
    if (num_tally_compute) error->all(FLERR, "pair_style mlip has no energies by pair for a tally compute");
    ev_init(eflag, vflag);
    const int owned = atom->nlocal, all = owned + atom->nghost, columns = vflag_atom || cvflag_atom ? 13 : 4;
    double total_virial[9] = {};
    results.assign(size_t(all) * columns, 0.0);    // energy, force and perhaps virial
    const bigint total = find_present();
    Call call{COMPUTE, update->ntimestep, total, owned, all, list_neighbors(), columns};
    call.positions = all ? atom->x[0] : nullptr;
    call.box = domain->h;
    call.types = present_types.data();
    call.periodic = domain->periodicity;
    call.neighbors = neighbors.data();
    call.results = results.data();
    call.virial = total_virial;
    call.watches = watches;
    uncertainties.assign(watches ? owned : 0, 0.0);
    call.uncertainties = uncertainties.data();
    ask(call);
    exchange(results.data(), columns, false);    // which holds with `newton off` too

    constexpr int ORDER[9] = {0, 4, 8, 1, 2, 5, 3, 6, 7}, TRANSPOSED[6] = {0, 4, 8, 3, 6, 7};
    for (int n = 0; n < 6 && vflag_global; n++) virial[n] -= (total_virial[ORDER[n]] + total_virial[TRANSPOSED[n]]) / 2;
    for (int i = 0; i < owned; i++) {
      const double *mine = &results[size_t(i) * columns], *by_strain = mine + 4;
      if (eflag_global) eng_vdwl += mine[0];
      if (eflag_atom) eatom[i] += mine[0];
      for (int n = 0; n < 3; n++) atom->f[i][n] += mine[1 + n];
      for (int n = 0; n < 6 && vflag_atom; n++) vatom[i][n] -= (by_strain[ORDER[n]] + by_strain[TRANSPOSED[n]]) / 2;
      for (int n = 0; n < 9 && cvflag_atom; n++) cvatom[i][n] -= by_strain[ORDER[n]];
    }
  }

  // `values` is [all, columns]. Forward, each ghost gets its owner's row; backward, each owner adds its ghosts'.
  // LAMMPS sends doubles, so floats travel two to a column.
  void exchange(double *values, int columns, bool is_forward, bool are_floats = false)
  {
    in_floats = are_floats;
    stride = columns;
    for (int first = 0; first < columns; first += COLUMNS_AT_ONCE) {
      exchanged = values + first;
      width = std::min(COLUMNS_AT_ONCE, columns - first);
      is_forward ? comm->forward_comm(this, width) : comm->reverse_comm(this, width);
    }
  }

  int pack_forward_comm(int count, int *atoms, double *buffer, int, int *) override
  {
    for (int n = 0; n < count; n++) std::copy_n(row(atoms[n]), width, buffer + n * width);
    return count * width;
  }

  void unpack_forward_comm(int count, int first, double *buffer) override
  {
    for (int n = 0; n < count; n++) std::copy_n(buffer + n * width, width, row(first + n));
  }

  int pack_reverse_comm(int count, int first, double *buffer) override
  {
    for (int n = 0; n < count; n++) std::copy_n(row(first + n), width, buffer + n * width);
    return count * width;
  }

  void unpack_reverse_comm(int count, int *atoms, double *buffer) override
  {
    for (int n = 0; n < count; n++)
      in_floats ? add<float>(buffer + n * width, row(atoms[n])) : add<double>(buffer + n * width, row(atoms[n]));
  }

 private:
  double cutoff = 0, *exchanged = nullptr;
  int width = 0, stride = 0, slots = 1, watches = 0;
  bool in_floats = false;
  std::vector<int> neighbors, present_types;
  std::vector<double> results;

  double *row(int index) { return exchanged + size_t(index) * stride; }

  template <class Number> void add(const double *from, double *to)
  {
    for (size_t n = 0; n < width * sizeof(double) / sizeof(Number); n++) ((Number *) to)[n] += ((const Number *) from)[n];
  }

  void ask(Call call)
  {
    call.cutoff = &cutoff;
    ask_python(lmp, this, call);
  }

  // Gives the type 0 to each atom that the model must not count: one of another style, or one that is excluded from
  // every list, which is how `fix gcmc` tries a deletion. Returns the number of the others, on all ranks.
  bigint find_present()
  {
    int excluded_groups = 0;    // the group 0 is `all`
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
    bigint mine = 0, total;
    for (int n = 0; n < list->inum; n++) mine += admit(list->ilist[n]) != 0;
    for (int i = atom->nlocal; i < atom->nlocal + atom->nghost; i++) admit(i);
    MPI_Allreduce(&mine, &total, 1, MPI_LMP_BIGINT, MPI_SUM, world);
    return total;
  }

  // Those within the cutoff, as [owned, slots]. An unused slot holds the number of all atoms.
  int list_neighbors()
  {
    for (bool is_tight = false; !is_tight;) {
      neighbors.assign(size_t(atom->nlocal) * slots, atom->nlocal + atom->nghost);
      int most = 1;
      for (int n = 0; n < list->inum; n++) most = std::max(most, fill_row(list->ilist[n]));
      is_tight = most <= slots && slots <= most + 2;
      if (!is_tight) slots = most;
    }
    return slots;
  }

  int fill_row(int i)
  {
    double **x = atom->x;
    int found = 0;
    for (int n = 0; n < list->numneigh[i]; n++) {
      const int j = list->firstneigh[i][n] & NEIGHMASK;
      const double dx = x[j][0] - x[i][0], dy = x[j][1] - x[i][1], dz = x[j][2] - x[i][2];
      if (dx * dx + dy * dy + dz * dz >= cutoff * cutoff || !present_types[i] || !present_types[j]) continue;
      if (found < slots) neighbors[size_t(i) * slots + found] = j;
      found++;
    }
    return found;
  }
};

#include "fix_watch.h"

void add_style(LAMMPS *lmp)
{
  (*lmp->modify->fix_map)["mlip/watch"] = [](LAMMPS *lmp, int count, char **words) -> Fix * { return new FixWatch(lmp, count, words); };
  Noted<Fix>::intercept(*lmp->modify->fix_map, {"gcmc", "widom"});
  Noted<Compute>::intercept(*lmp->modify->compute_map, {"heat/flux", "centroid/stress/atom"});
  (*lmp->force->pair_map)["mlip"] = [](LAMMPS *lmp) -> Pair * { return new PairMLIP(lmp); };
}

struct AddStyle : Command {    // `clear` forgets added styles, and keeps added commands
  explicit AddStyle(LAMMPS *lmp) : Command(lmp) {}
  void command(int, char **) override { add_style(lmp); }
};

}    // namespace

extern "C" {

void mlip_install(LAMMPS *lmp, const char *(*function)(void *, Call *))
{
  callback = function;
  failure.clear();
  add_style(lmp);
  (*lmp->input->command_map)["mlip_add_style"] = [](LAMMPS *lmp) -> Command * { return new AddStyle(lmp); };
}

void mlip_exchange(PairMLIP *pair, double *values, int columns, int is_forward, int are_floats)
{
  pair->exchange(values, columns, is_forward, are_floats);
}

void mlip_gather(char *mine, char *all, int bytes) { MPI_Allgather(mine, bytes, MPI_CHAR, all, bytes, MPI_CHAR, MPI_COMM_WORLD); }

const char *mlip_failure() { return failure.c_str(); }

void mlip_abort(int status) { MPI_Abort(MPI_COMM_WORLD, status); }
}
