// Read the named arrays of a potential file, trusting nothing in it. potential_file.py writes them.

#pragma once
#include <map>
#include <stdexcept>

#include "engine.h"
#include "vectors.h"

namespace mlip {

using Numbers = std::vector<double>;

class Arrays {
 public:
  static constexpr uint32_t VERSION = 1;

  explicit Arrays(std::string_view content) : rest(content) {
    if (rest.substr(0, MAGIC.size()) != MAGIC) throw std::runtime_error("is no potential that `mlip export` wrote");
    next(MAGIC.size());
    if (const uint32_t version = next_number<uint32_t>(); version != VERSION)
      throw std::runtime_error("is of format " + std::to_string(version) + ", which this plugin does not read; " +
                               "use the plugin that was exported with it");
    const uint32_t checksum = next_number<uint32_t>();
    require(checksum == crc32(rest), "its checksum is wrong");
    while (!rest.empty()) {
      const std::string name(next(next_number<uint32_t>()));
      const std::string_view values = next(sizeof(double) * uint64_t(next_number<uint32_t>()));
      Numbers &numbers = arrays[name] = Numbers(values.size() / sizeof(double));
      values.copy(reinterpret_cast<char *>(numbers.data()), values.size());
      for (const double number : numbers) require(std::abs(number) < 1e30, "it holds a number that is not finite");
    }
  }

  static void require(bool is_true, const std::string &fault) {
    if (!is_true) throw std::runtime_error("is damaged: " + fault + "; copy or export it again");
  }

  bool empty() const { return arrays.empty(); }
  size_t size_of(const std::string &name) const { return arrays.count(name) ? arrays.at(name).size() : 0; }

  // Each of these hands an array out once.
  Numbers take(const std::string &name, size_t size) {
    require(size_of(name) == size, "its array " + name + " is missing or of the wrong size");
    return arrays.count(name) ? std::move(arrays.extract(name).mapped()) : Numbers();
  }
  Numbers take(const std::string &name) { return take(name, size_of(name)); }
  Numbers or_zeros(const std::string &name, size_t size) { return size_of(name) ? take(name, size) : Numbers(size); }
  double number(const std::string &name, double least = -1e30, double most = 1e30) {
    const double number = take(name, 1)[0];
    require(least <= number && number <= most, "its " + name + " is out of range");
    return number;
  }
  std::string text(const std::string &name) {
    std::string text;
    for (const double byte : take(name)) text += char(int(std::clamp(byte, 32., 255.)));
    return text;
  }

 private:
  std::string_view rest;
  std::map<std::string, Numbers> arrays;

  std::string_view next(uint64_t size) {
    require(size <= rest.size(), "it ends too early");
    rest.remove_prefix(size);
    return {rest.data() - size, size};
  }

  template <class Number> Number next_number() {  // little-endian, as are all processors that this is built for
    Number number;
    std::memcpy(&number, next(sizeof number).data(), sizeof number);
    return number;
  }

  static uint32_t crc32(std::string_view bytes) {
    uint32_t of_byte[256], crc = ~0u;
    for (uint32_t byte = 0; byte < 256; byte++)
      for (uint32_t bit = 0, &entry = of_byte[byte] = byte; bit < 8; bit++) entry = entry >> 1 ^ entry % 2 * 0xEDB88320;
    for (const unsigned char byte : bytes) crc = crc >> 8 ^ of_byte[(crc ^ byte) & 255];
    return ~crc;
  }
};

}  // namespace mlip
