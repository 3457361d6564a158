//! A communicator's ranks as a grid, with a communicator along each axis.

use std::ops::Index;

use crate::comm::Comm;
use crate::ffi::comm::none_made;
use crate::operations::signature::{Kind, Signature};
use crate::types::error::{Error, Origin, Result};

/// This rank's communicator along each named axis of a grid. See [`Comm::mesh`].
///
/// `mesh["tp"]` is [`get`](Self::get), but panics on a name that is none of the axes.
#[derive(Clone, Debug)]
#[doc(alias = "DeviceMesh")]
pub struct Mesh {
    axes: Vec<Axis>,
    parent_rank: usize,
}

#[derive(Clone, Debug)]
struct Axis {
    name: String,
    comm: Comm,
    /// How far apart in the parent two neighbours on it are.
    stride: usize,
}

impl Comm {
    /// Lays the ranks out as a grid with these names and sizes, and splits off a communicator along
    /// each axis. The last axis varies fastest, so its ranks are neighbours. Collective.
    ///
    /// Each is a child, as [`split`](Self::split) makes one, and errors and histories name it after
    /// its axis.
    ///
    /// ```
    /// # use nccl::*; nccl_emulator::install(4).unwrap(); spawn_threads(|comm| {
    /// let mesh = comm.mesh(&[("dp", 2), ("tp", 2)])?; // of four ranks
    /// assert_eq!(mesh.coordinates(), [comm.rank() / 2, comm.rank() % 2]);
    /// let sum = mesh["tp"].all_reduce_scalar(comm.rank() as u32, ReduceOp::Sum)?;
    /// assert_eq!(sum, [0 + 1, 2 + 3][comm.rank() / 2]);
    /// # comm.synchronize() }).unwrap();
    /// ```
    ///
    /// # Errors
    /// On every rank, if the sizes do not multiply to [`size`](Self::size), a name repeats, or the
    /// ranks ask for different meshes. Otherwise as [`split`](Self::split).
    #[track_caller]
    pub fn mesh(&self, axes: &[(&str, usize)]) -> Result<Mesh> {
        let origin = self.target.state.origin(Kind::Mesh.name());
        // First, so that no rank is left waiting for one that alone has bad sizes.
        let own = format!("mesh({axes:?})");
        (self.begin(Signature::of(Kind::Mesh))?).agree(own, "give all ranks the same axes")?;
        check(origin, axes, self.size())?;

        let (mut made, mut stride) = (Vec::new(), self.size());
        for &(name, size) in axes {
            stride /= size;
            let first = self.rank() - self.rank() / stride % size * stride;
            let mut builder = self.settings().clone();
            builder.choices.axes = Some(match builder.choices.axes {
                Some(outer) => format!("{outer}/{name}"),
                None => name.to_owned(),
            });
            let comm = builder.split(self, Some(first), 0)?;
            made.push(Axis {
                name: name.to_owned(),
                comm: comm.ok_or_else(|| none_made(origin))?,
                stride,
            });
        }
        Ok(Mesh {
            axes: made,
            parent_rank: self.rank(),
        })
    }
}

fn check(origin: Origin, axes: &[(&str, usize)], ranks: usize) -> Result<()> {
    let product = (axes.iter()).fold(1_usize, |product, (_, size)| product.saturating_mul(*size));
    if product != ranks {
        return Err(origin.invalid(format!(
            "the sizes of {axes:?} multiply to {product}, but there are {ranks} ranks. Make them \
             multiply to {ranks}"
        )));
    }
    for (index, (name, _)) in axes.iter().enumerate() {
        if axes[..index].iter().any(|(earlier, _)| earlier == name) {
            return Err(origin.invalid(format!("two axes are named {name:?}. Rename one")));
        }
    }
    Ok(())
}

impl Mesh {
    /// The communicator of the ranks that differ from this one only along `axis`. Its
    /// [`rank`](Comm::rank) is this rank's coordinate there.
    ///
    /// # Errors
    /// If no axis has that name.
    pub fn get(&self, axis: &str) -> Result<&Comm> {
        self.axis(axis).map(|axis| &axis.comm)
    }

    /// Each axis's name and communicator, in order.
    pub fn axes(&self) -> impl Iterator<Item = (&str, &Comm)> {
        self.axes.iter().map(|axis| (&*axis.name, &axis.comm))
    }

    /// This rank's place along each axis, in order.
    pub fn coordinates(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.comm.rank()).collect()
    }

    /// For each rank of `axis`'s communicator, its rank in the parent.
    ///
    /// # Errors
    /// If no axis has that name.
    pub fn parent_ranks(&self, axis: &str) -> Result<Vec<usize>> {
        let Axis { comm, stride, .. } = self.axis(axis)?;
        let first = self.parent_rank - comm.rank() * stride;
        Ok((0..comm.size()).map(|rank| first + rank * stride).collect())
    }

    /// The rank in the parent that is at `coordinates`.
    ///
    /// # Errors
    /// Unless there is one for each axis, below its size.
    pub fn parent_rank_at(&self, coordinates: &[usize]) -> Result<usize> {
        let origin = self.origin();
        if coordinates.len() != self.axes.len() {
            return Err(Error::Length {
                origin,
                buffer: "coordinates",
                expected: self.axes.len(),
                actual: coordinates.len(),
            });
        }
        let offset = |(axis, &coordinate): (&Axis, &usize)| {
            origin.rank_below("coordinates", coordinate, axis.comm.size())?;
            Ok(coordinate * axis.stride)
        };
        self.axes.iter().zip(coordinates).map(offset).sum()
    }

    fn axis(&self, name: &str) -> Result<&Axis> {
        let found = self.axes.iter().find(|axis| axis.name == name);
        found.ok_or_else(|| {
            let names = Vec::from_iter(self.axes().map(|(name, _)| name));
            (self.origin()).invalid(format!("there is no axis {name:?}. The axes are {names:?}"))
        })
    }

    fn origin(&self) -> Origin {
        Origin::on(Kind::Mesh.name(), self.parent_rank)
    }
}

impl Index<&str> for Mesh {
    type Output = Comm;

    #[track_caller]
    fn index(&self, axis: &str) -> &Comm {
        match self.get(axis) {
            Ok(comm) => comm,
            Err(error) => panic!("{error}"),
        }
    }
}
