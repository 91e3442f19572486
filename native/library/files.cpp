#include "library/files.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/resource.h>
#include <sys/vfs.h>

#include <cerrno>
#include <cstdlib>

#include "library/error.h"
#include "runtime/disk.h"
#include "runtime/pages.h"

namespace holdall {
namespace {

std::string cache_folder() {
  const char *cache = std::getenv("XDG_CACHE_HOME"), *home = std::getenv("HOME");
  if (cache != nullptr && cache[0] == '/') return std::string(cache) + "/holdall";
  return home != nullptr && home[0] == '/' ? std::string(home) + "/.cache/holdall" : "/var/tmp";
}

}  // namespace

Pages::Pages(size_t bytes) : lead_(0), bytes_(bytes), start_(static_cast<std::byte*>(map_zeros(length()))) {}

Pages::Pages(int descriptor, int64_t offset, size_t bytes) : lead_(offset % page_bytes()), bytes_(bytes) {
  void* start = mmap(nullptr, length(), PROT_READ, MAP_SHARED, descriptor, offset - lead_);
  if (start == MAP_FAILED) {
    const int code = errno;
    throw Error(code == ENOMEM ? HOLDALL_NO_MEMORY : HOLDALL_DISK_ERROR, "cannot map the weights: " + reason(code));
  }
  start_ = static_cast<std::byte*>(start);
}

Pages::~Pages() { munmap(start_, length()); }

bool Pages::page_in(size_t offset, size_t bytes) const {
  constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which older headers lack.
  return madvise(data() + offset, bytes, kPopulateRead) == 0;
}

// Without O_NONBLOCK, a pipe in the file's place would hold the caller for ever.
ModelFile::ModelFile(std::string path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0 || fstat(descriptor_, &opened_) != 0) {
    const std::string why = reason(errno);
    throw Error(HOLDALL_BAD_MODEL, "cannot open " + quoted(path_) + ": " + why +
                                       "; name the folder 'model' inside one that `holdall export` has written");
  }
  if (!S_ISREG(opened_.st_mode)) throw Error(HOLDALL_BAD_MODEL, quoted(path_) + " is no regular file");
}

int ModelFile::try_read(std::span<std::byte> into, int64_t offset) const {
  return Disk(false, 0).move({false, descriptor_, offset, into.data(), std::ssize(into)}, false);
}

void ModelFile::read(std::span<std::byte> into, int64_t offset) const {
  if (const int code = try_read(into, offset)) fail(code);
}

void ModelFile::fail(int code) const {
  throw Error(HOLDALL_DISK_ERROR, "cannot read " + quoted(path_) + ": " + reason(code));
}

void ModelFile::require_unchanged() const {
  struct stat now;
  if (fstat(descriptor_, &now) != 0) fail(errno);
  if (now.st_size != opened_.st_size || now.st_mtim.tv_sec != opened_.st_mtim.tv_sec ||
      now.st_mtim.tv_nsec != opened_.st_mtim.tv_nsec) {
    throw Error(HOLDALL_BAD_MODEL,
                quoted(path_) + " was changed while in use; load it again, and replace it only by renaming");
  }
}

SpillFile::SpillFile(const std::string& folder, int64_t bytes)
    : folder_(folder.empty() ? cache_folder() : folder), descriptor_(open_nameless()), bytes_(bytes) {
  struct statfs disk;
  if (fstatfs(descriptor_, &disk) == 0) {
    const auto kind = static_cast<uint32_t>(disk.f_type);
    if (kind == TMPFS_MAGIC || kind == RAMFS_MAGIC) fail("that is memory and not a disk");
  }
  rlimit limit;  // Going past it would raise a signal that ends the process.
  const bool too_large = getrlimit(RLIMIT_FSIZE, &limit) == 0 && static_cast<rlim_t>(bytes) > limit.rlim_cur;
  if (const int code = too_large ? EFBIG : posix_fallocate(descriptor_, 0, bytes)) {
    fail(reason(code) + ", for " + std::to_string(bytes) + " bytes");
  }
}

int SpillFile::open_nameless() const {
  for (size_t end = 0; end != std::string::npos;) {
    end = folder_.find('/', end + 1);
    mkdir(folder_.substr(0, end).c_str(), 0700);
  }
  std::string path = folder_ + "/spill-XXXXXX";
  const int descriptor = mkostemp(path.data(), O_CLOEXEC);
  if (descriptor < 0) fail(reason(errno));
  unlink(path.c_str());
  return descriptor;
}

void SpillFile::fail(const std::string& why) const {
  throw Error(HOLDALL_DISK_ERROR, "cannot spill to " + quoted(folder_) + ": " + why +
                                      "; name another folder (spill_dir, XDG_CACHE_HOME), or export with --no-spill");
}

}  // namespace holdall
