//! A dependent that prints which NCCL it was built with, and which it got.

use nccl_sys::FUNCTIONS;

fn main() -> Result<(), nccl_sys::LoadError> {
    println!(
        "built with {} in {}: {} {}",
        env!("BUILT_VERSION"),
        env!("BUILT_ROOT"),
        env!("BUILT_INCLUDE"),
        env!("BUILT_LIB")
    );
    let library = nccl_sys::load()?;
    println!("runs with {}", library.version());
    #[cfg(feature = "safe")]
    println!("the safe API has {}", nccl::version().unwrap());
    for function in FUNCTIONS {
        let is_present = library.api().has(function.name);
        let is_due = function.since <= library.version();
        assert_eq!(is_present, is_due, "{function:?}");
        if is_present {
            println!("has {}", function.name);
        }
    }
    #[cfg(feature = "bindgen")]
    assert!(nccl_sys::header::api(library).is_some());
    Ok(())
}
