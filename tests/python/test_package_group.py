"""load(group=) with gloo on three processes."""

from package import MIB, TOP, built, need, run, sample

built()
torch = need("torch")
reference = need("safetensors.torch")

# Forked, so that torch is imported once.
RANKS = """
    import multiprocessing, pathlib, pytest, torch, torch.distributed as dist
    from safetensors.torch import load_file
    from package import assert_same

    def bytes_read():
        return int(pathlib.Path("/proc/self/io").read_text().split()[1])

    def main(rank, file):
        dist.init_process_group("gloo", f"file://{file}.store", rank=rank, world_size=3)
        world = dist.group.WORLD
        expected = load_file(file)
        assert_same(weightfs.load(file, group=world), expected)
        own = weightfs.load(file, group=world, own_storage=True)
        assert all(tensor.untyped_storage().resizable() for tensor in own.values())
        assert_same(own, expected)
        before = bytes_read()
        weightfs.load(file, group=world)
        assert 0.3 < (bytes_read() - before) / file.stat().st_size < 0.4

        cast = weightfs.load(file, group=world, dtype=torch.half, slices={"a.f32": (1, 2, 4)})
        assert_same(cast, weightfs.load(file, dtype=torch.half, slices={"a.f32": (1, 2, 4)}))
        assert weightfs.load(file, group=world, names=["empty"])["empty"].shape == (0, 3)
        with pytest.raises(ValueError, match="every rank must name the same"):
            weightfs.load(file, group=world, prefix="ab"[rank % 2])
        with pytest.raises(ValueError, match="another rank's checkpoint has other values"):
            weightfs.load(file.with_name("tuned.safetensors") if rank == 2 else file, group=world)
        with pytest.raises(FileNotFoundError if rank == 1 else RuntimeError, match="No such file"):
            weightfs.load(f"{file}.gone" if rank == 1 else file, group=world)
        dist.barrier()
        dist.destroy_process_group()

    fork = multiprocessing.get_context("fork")
    file = pathlib.Path(sys.argv[1])
    ranks = [fork.Process(target=main, args=(rank, file), daemon=True) for rank in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(60)
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
"""


def test_each_rank_reads_its_third_gets_everything_and_hears_of_failures(source, request):
    large = torch.arange(6 * MIB, dtype=torch.int32)
    reference.save_file(sample() | {"large": large}, source / "model.safetensors")
    reference.save_file(sample() | {"large": large + 1}, source / "tuned.safetensors")
    script = f"    sys.path.append({str(TOP / 'tests/support')!r})" + RANKS
    run(script, source / "model.safetensors", env={"GLOO_SOCKET_IFNAME": "lo"})
