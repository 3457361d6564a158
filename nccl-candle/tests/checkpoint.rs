//! Reading files and folders, on the CPU.

mod common;

use std::fs;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use nccl_candle::{Checkpoint, Shard};
use safetensors::{Dtype, tensor::TensorView};

use common::{Result, assert_fails};

fn open(path: impl AsRef<Path>) -> candle_core::Result<Checkpoint> {
    Checkpoint::open(path, DType::BF16, &Device::Cpu)
}

fn stored(dtype: Dtype, shape: &[usize], bytes: &[u8]) -> Result<Checkpoint> {
    let file = tempfile::NamedTempFile::new()?;
    let view = TensorView::new(dtype, shape.to_vec(), bytes)?;
    fs::write(&file, safetensors::serialize([("x", view)], None)?)?;
    Ok(open(&file)?)
}

fn save(folder: &Path, file: &str, names: &[&str], value: u32) -> Result {
    let tensor = Tensor::new(value, &Device::Cpu)?;
    let tensors = names.iter().map(|&name| (name, tensor.clone())).collect();
    Ok(candle_core::safetensors::save(
        &tensors,
        folder.join(format!("{file}.safetensors")),
    )?)
}

/// Its index puts `a` and `b` in files of those names, of which there is only the first.
fn indexed() -> Result<tempfile::TempDir> {
    let folder = tempfile::tempdir()?;
    let index = r#"{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}"#;
    fs::write(folder.path().join("model.safetensors.index.json"), index)?;
    save(folder.path(), "a", &["a"], 1)?;
    Ok(folder)
}

const SECOND_HALF: Shard = Shard {
    dim: 1,
    index: 1,
    count: 2,
};

#[test]
fn integers_and_fp8_are_not_converted() -> Result {
    let packed = stored(
        Dtype::I32,
        &[1, 2],
        [7, 305_419_896].map(i32::to_le_bytes).as_flattened(),
    )?;
    assert_eq!(packed.get("x")?.to_vec2::<i32>()?, [[7, 305_419_896]]);
    assert_eq!(
        packed.shard("x", SECOND_HALF)?.to_vec2::<i32>()?,
        [[305_419_896]]
    );
    assert_eq!(
        stored(Dtype::F8_E4M3, &[1], &[0x38])?.get("x")?.dtype(),
        DType::F8E4M3
    );
    Ok(())
}

#[test]
fn a_float_is_converted_unless_it_is_asked_for_as_stored() -> Result {
    let scale = stored(Dtype::F32, &[], &0.123_456_f32.to_le_bytes())?;
    assert_eq!(scale.get("x")?.dtype(), DType::BF16);
    assert_eq!(scale.as_stored().get("x")?.to_scalar::<f32>()?, 0.123_456);
    Ok(())
}

#[test]
fn types_that_candle_lacks_are_read_as_bytes() -> Result {
    for dtype in [Dtype::I8, Dtype::F8_E5M2, Dtype::BOOL] {
        let checkpoint = stored(dtype, &[2], &[1, 0])?;
        assert_fails(checkpoint.get("x"), "Checkpoint::bytes");
        assert_eq!(checkpoint.info("x")?.dtype, dtype);
        assert_eq!(checkpoint.bytes("x")?, [1, 0]);
    }
    assert_fails(
        stored(Dtype::F4, &[2, 2], &[1, 2])?.shard("x", SECOND_HALF),
        "split a byte",
    );
    Ok(())
}

#[test]
fn the_index_says_where_each_tensor_is() -> Result {
    let folder = indexed()?;
    save(folder.path(), "b", &["a", "b"], 2)?;
    save(folder.path(), "stale", &["a", "b", "c"], 3)?;
    let checkpoint = open(&folder)?;
    assert_eq!(checkpoint.names(), ["a", "b"].into());
    assert_eq!(checkpoint.get("a")?.to_scalar::<u32>()?, 1);
    assert_eq!(checkpoint.get("b")?.to_scalar::<u32>()?, 2);
    Ok(())
}

#[test]
fn a_missing_shard_fails_only_its_own_tensors() -> Result {
    let checkpoint = open(indexed()?)?;
    assert_eq!(checkpoint.get("a")?.to_scalar::<u32>()?, 1);
    assert!(checkpoint.contains("b"));
    assert_fails(checkpoint.get("b"), "b.safetensors");
    Ok(())
}

#[test]
fn a_single_file_outlives_an_old_index() -> Result {
    let folder = indexed()?;
    save(folder.path(), "model", &["a"], 4)?;
    assert_fails(open(&folder), "Remove the older");
    fs::remove_file(folder.path().join("a.safetensors"))?;
    assert_eq!(open(&folder)?.get("a")?.to_scalar::<u32>()?, 4);
    Ok(())
}

#[test]
fn a_macs_attribute_files_are_skipped() -> Result {
    let folder = tempfile::tempdir()?;
    save(folder.path(), "model", &["a"], 1)?;
    fs::write(
        folder.path().join("._model.safetensors"),
        b"\0\x05\x16\x07\0\x02\0\0Mac OS X",
    )?;
    assert_eq!(open(&folder)?.names(), ["a"].into());
    Ok(())
}

#[test]
fn damaged_files_are_refused() -> Result {
    let folder = tempfile::tempdir()?;
    assert_fails(open(&folder), "holds no tensors");
    save(folder.path(), "model", &["x"], 1)?;
    let file = folder.path().join("model.safetensors");
    let bytes = fs::read(&file)?;
    for damaged in [
        &bytes[..3],
        &bytes[..20],
        &bytes[..bytes.len() - 1],
        b"version https://git-lfs",
    ] {
        fs::write(&file, damaged)?;
        assert_fails(open(&folder), "Download it again");
    }
    for damaged in ["", "[]", "{}", r#"{"weight_map": {"a": 1}}"#] {
        fs::write(folder.path().join("model.safetensors.index.json"), damaged)?;
        assert_fails(open(&folder), "weight_map");
    }
    Ok(())
}
