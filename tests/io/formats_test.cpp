#include <gtest/gtest.h>

#include "helpers.hpp"

namespace attn::test {
namespace {

namespace fs = std::filesystem;

SavedCase read_one(const fs::path& path, const ReadOptions& options = {.layout = Layout::bshd}) {
  return read_calls({kData / path}, options).at(0).readings.at(0);
}

TEST(Formats, AllHoldTheSameCall) {
  int files = 0;
  for (const fs::directory_entry& file : fs::directory_iterator(kData / "same")) {
    SCOPED_TRACE(file.path().string());
    const SavedCase saved = read_one("same" / file.path().filename());
    EXPECT_EQ(saved.problem.dtype, DType::bf16);
    for (const Role role : {Role::q, Role::k, Role::v, Role::out})
      EXPECT_TRUE(has_pattern(saved.tensors[role], role));
    ++files;
  }
  EXPECT_EQ(files, 16);
}

TEST(Formats, EachCarriesOptions) {
  EXPECT_EQ(read_one("same/dict.pt").problem.scale, 0.25);
  EXPECT_EQ(read_one("same/nested.pt").problem.scale, 0.5);
  EXPECT_TRUE(mentions(read_one("same/nested.pt").assumed, "config.seed"));
  EXPECT_EQ(read_one("same/compressed.npz").problem.align, Align::top_left);
  EXPECT_EQ(describe(read_one("same/groups.h5").problem),
            "bf16, batch 2, 2 heads, 5 x 5, head size 4, causal, window 3,0");
  EXPECT_EQ(describe(read_one("same/options.safetensors").problem),
            "bf16, batch 2, 2 heads, 5 x 5, head size 4, causal, window 3,-1");
}

TEST(Formats, FlagsOverrideStoredOptions) {
  const Problem problem =
      read_one("same/dict.pt", {.flags = {{{&kCausal, {.causal = false}}, {&kScale, {.scale = 2}}}}}).problem;
  EXPECT_FALSE(problem.causal);
  EXPECT_EQ(problem.scale, 2);
}

TEST(Formats, ViewsKeepStridesOffsetsAndStorage) {
  const SavedCase saved = read_one("views.pt", {.layout = Layout::bhsd});
  EXPECT_TRUE(has_pattern(saved.tensors[Role::k], Role::k));
  EXPECT_EQ(saved.origins[Role::k].stride, (Dims{40, 4, 8, 1}));
  EXPECT_EQ(saved.origins[Role::k].offset, 88);
  EXPECT_NE(saved.origins[Role::k].storage, -1);
  EXPECT_EQ(saved.origins[Role::k].storage, saved.origins[Role::v].storage);
}

TEST(Formats, UncompressedFilesAreMapped) {
  for (const char* name : {"same/dict.pt", "same/options.safetensors", "same/folder", "same/groups.h5"}) {
    const SavedCase saved = read_one(name);
    const auto address = reinterpret_cast<uintptr_t>(saved.tensors[Role::q].data);
    const std::unique_ptr<FILE, int (*)(FILE*)> maps(fopen("/proc/self/maps", "r"), fclose);
    std::string owner;
    for (std::array<char, 8192> line{}; fgets(line.data(), line.size(), maps.get()) != nullptr;) {
      char* rest = nullptr;
      if (strtoull(line.data(), &rest, 16) <= address && address < strtoull(rest + 1, nullptr, 16))
        owner = line.data();
    }
    EXPECT_PRED_FORMAT2(testing::IsSubstring, name, owner);
  }
}

TEST(Files, DumpsOfBothPassesMakeOneCall) {
  const SavedCase saved = read_one("dumps");
  EXPECT_TRUE(saved.problem.backward);
  EXPECT_EQ(saved.origins[Role::q].name, "fwd_Q.pt");
  EXPECT_TRUE(has_pattern(saved.tensors[Role::q], Role::q));
  EXPECT_TRUE(has_pattern(saved.tensors[Role::dout], Role::dout));
  EXPECT_EQ(saved.backward_inputs[Role::q].at({}), -pattern(Role::q, 0));
  EXPECT_FALSE(saved.backward_inputs[Role::k]);
}

TEST(Files, NestedCallsShareOuterOptions) {
  const std::vector<SavedCall> calls = read_calls({kData / "layers.pt"}, {});
  ASSERT_EQ(calls.size(), 2);
  EXPECT_TRUE(calls[1].label.ends_with("layers.pt: layer1"));
  for (const int i : {0, 1}) {
    EXPECT_TRUE(calls[i].readings[0].problem.causal);
    EXPECT_EQ(calls[i].readings[0].problem.scale, i + 1);
  }
}

TEST(Files, WholeCallsInOneFolderShareNothing) {
  const std::vector<SavedCall> calls =
      read_calls({kData / "same/dict.pt", kData / "same/tuple.pt", kData / "same/folder"}, {});
  ASSERT_EQ(calls.size(), 3);
  EXPECT_TRUE(calls[0].readings[0].problem.causal);
  EXPECT_FALSE(calls[1].readings[0].problem.causal);
  EXPECT_FALSE(calls[2].readings[0].problem.causal);
}

TEST(Files, MapNamesEntriesAndFiles) {
  const SavedCase swapped =
      read_one("same/nested.pt", {Layout::bshd, {{"q", "inputs.KEY"}, {"k", "query"}, {"out", "none"}}});
  EXPECT_TRUE(has_pattern(swapped.tensors[Role::q], Role::k));
  EXPECT_TRUE(has_pattern(swapped.tensors[Role::k], Role::q));
  EXPECT_FALSE(swapped.tensors[Role::out]);
  EXPECT_TRUE(has_pattern(read_one("same/folder", {Layout::bshd, {{"dout", "out.npy"}}}).tensors[Role::dout],
                          Role::out));
  EXPECT_ERROR(read_one("same/dict.pt", {.names = {{"q", "absent"}}}),
               "--map q=absent matches nothing; it holds q, k");
  EXPECT_ERROR(read_one("same/dict.pt", {.names = {{"x", "q"}}}), "'x' is not the name");
}

TEST(Files, AFolderMayHoldOtherFiles) {
  const Scratch folder;
  fs::copy(kData / "same/folder", folder.path);
  folder.write("notes.txt", "from the nightly run");
  folder.write("._q.npy", "Finder's data");
  EXPECT_TRUE(mentions(read_one(folder.path).assumed, "not read: notes.txt"));
  folder.write("lse.npy", "");
  EXPECT_ERROR(read_one(folder.path), "lse.npy: the file is empty");
}

TEST(Files, TensorsAreListedWithoutACall) {
  const std::vector<NamedTensor> tensors = read_tensors({kData / "same/nested.pt"}, {});
  ASSERT_EQ(tensors.size(), 6);
  EXPECT_EQ(tensors[0].name, "inputs.Query");
  EXPECT_EQ(tensors[0].role, Role::q);
  EXPECT_EQ(tensors[0].shape, (Shape{2, 5, 2, 4}));
  EXPECT_EQ(tensors[5].view.at({}), 1);
  for (const NamedTensor& tensor : read_tensors({kData / "layers.pt"}, {})) EXPECT_FALSE(tensor.role);
}

}  // namespace
}  // namespace attn::test
