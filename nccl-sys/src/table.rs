//! The function table, the same whether NCCL is loaded or linked.

use crate::{FUNCTIONS, Version};

/// One host function of `nccl.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Function {
    /// Its C name.
    pub name: &'static str,
    /// The first public release that has it, or [`Version::OLDEST_SUPPORTED`] if that has it.
    pub since: Version,
}

/// The first release that has the C function `name`, or `None` if there is no such function.
pub fn since(name: &str) -> Option<Version> {
    FUNCTIONS
        .iter()
        .find(|function| function.name == name)
        .map(|function| function.since)
}

/// Expands the generated list of functions into `Api` and `FUNCTIONS`.
macro_rules! functions {
    (
        required { $(fn $base:ident($($base_arg:tt)*) $(-> $base_ret:ty)?;)* }
        optional { $([$major:literal, $minor:literal, $patch:literal] fn $later:ident($($arg:tt)*) $(-> $ret:ty)?;)* }
    ) => {
        use core::ffi::*;

        /// NCCL's host functions, under their C names.
        ///
        /// Those that came after 2.12.10 are `None` when the library lacks them.
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub struct Api {
            $(
                /// In every supported NCCL.
                pub $base: unsafe extern "C" fn($($base_arg)*) $(-> $base_ret)?,
            )*
            $(
                #[doc = concat!("Since NCCL ", $major, ".", $minor, ".", $patch, ".")]
                pub $later: Option<unsafe extern "C" fn($($arg)*) $(-> $ret)?>,
            )*
        }

        impl Api {
            /// Whether the library has the C function `name`.
            pub fn has(&self, name: &str) -> bool {
                match name {
                    $(stringify!($base) => true,)*
                    $(stringify!($later) => self.$later.is_some(),)*
                    _ => false,
                }
            }

            /// Fills the table, or names a required function that is missing.
            ///
            /// # Safety
            /// `address` returns null or the address of NCCL's function of that name.
            #[allow(clippy::missing_transmute_annotations)]
            pub(crate) unsafe fn resolve(address: impl Fn(&str) -> *const c_void) -> Result<Self, &'static str> {
                // SAFETY: each address is null, which is `None`, or by the caller's promise a
                // function with the signature that `nccl.h` gives it.
                unsafe {
                    Ok(Self {
                        $($base: core::mem::transmute::<_, Option<_>>(address(stringify!($base))).ok_or(stringify!($base))?,)*
                        $($later: core::mem::transmute(address(stringify!($later))),)*
                    })
                }
            }
        }

        /// Every function in [`Api`], with the release that brought it.
        pub const FUNCTIONS: &[$crate::Function] = &[
            $($crate::Function { name: stringify!($base), since: $crate::Version::OLDEST_SUPPORTED },)*
            $($crate::Function { name: stringify!($later), since: $crate::Version::new($major, $minor, $patch) },)*
        ];
    };
}
