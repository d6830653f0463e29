"""Everyday uses of an `np.memmap`, one to a line. The last statement gives the result, if any.

`x` is a float32 matrix of 8 by 6, `s` a float64 one of 5 by 5, `v` a float64 vector of 8, `k` 8
int64 labels, `z` 6 complex numbers and `im` a uint8 image of 6 by 5 by 3. All are in files.
`a` is a plain array of the shape of `x`, and `rng` a seeded generator.
"""

ATTRIBUTES = """
x.shape, x.dtype, x.ndim, x.size, x.nbytes, x.itemsize, len(x)
x.strides
x.flags.writeable, x.flags["WRITEABLE"]
x.T
im.mT
z.real, z.imag
x.real, x.imag
list(x.flat)
x.flat[7], x.flat[-1], x.flat[2:9]
bytes(x.data)
str(x)
f"{x[0, 0]:.2f} {x[0, 0, ...]:.3f} {v}"
np.shape(x), np.ndim(x), np.size(x)
[row.sum() for row in x]
list(reversed(v))
sorted(v), max(v), sum(k)
float(x[1, 2]), int(k[3]), bool(k[0])
2 in k
x[k], x[x > 0.5], x[::-1, 1:4], x[None, ..., 2]
a[k]
copy.deepcopy(x)
pickle.loads(pickle.dumps(x))
json.dumps(k.tolist())
hashlib.sha256(x.tobytes()).hexdigest()
hashlib.sha256(x).hexdigest()
isinstance(x, np.ndarray) or hasattr(x, "__array__")
x.flush()
"""

METHODS = """
x.sum(), x.sum(0), x.sum(axis=1, keepdims=True)
x.mean(), x.mean(axis=0, dtype="f8")
x.std(0), x.var(1, ddof=1)
x.min(), x.max(1)
x.argmin(), x.argmax(1)
x.prod(0), x.cumsum(1), v.cumprod()
k.all(), k.any()
x.astype("f2"), x.astype(np.float32, copy=False)
(im.astype("f4") / 255).mean()
x.copy()
y = x.copy(); y[0] = 0; y
y = x.flatten(); y[0] = 0; y
x.reshape(6, 8), x.reshape((-1, 2), order="F")
x.ravel(), x.T.ravel()
im.transpose(2, 0, 1), im.swapaxes(0, 1)
x[:1].squeeze()
x.view("i4"), x.view(np.uint8).shape
x.view(np.ndarray), k.view("M8[s]")
x.tolist(), x.item(5), x[2, 3, ...].item()
x.tofile(name := folder / "out.bin"); name.read_bytes()
x.round(1), x.clip(0.2, 0.7)
x.dot(x.T)
s.trace(), s.diagonal()
v.argsort(), v.argpartition(3)
k.nonzero()
x.take([1, 3], axis=0), x.compress([True, False, True], axis=1)
k.repeat(2), k.choose([10, 20, 30])
np.sort(v).searchsorted(v), v.searchsorted(0.5)
z.conj()
x.byteswap()
x + 1, 2 * x, x / v[:, None], x**2, -x, abs(x)
x @ x.T, a.T @ x
x == a, x > 0.5, k != 1
k // 2, k % 2, k & 1, ~k, k << 1, divmod(k, 2)
(x - x.mean(0)) / x.std(0)
"""

WRITES = """
x[0] = 1
x[:, 1] = v
x[x > 0.5] = 0
x[[1, 3]] = a[:2]
x[1:] = x[:-1]
x[0], x[1] = x[1], x[0]
x[[0, 1]] = x[[1, 0]]
x += 1
x[2:4] *= 2
x /= x.sum(1, keepdims=True)
x -= x.mean(0)
s @= s
s += s.T
x.fill(3)
x[1].fill(0)
x.sort()
x.sort(axis=0)
x[:, 2].sort()
v.partition(3)
x.put([0, 7], [5, 6])
x.byteswap(inplace=True)
x.byteswap(True)
x.T[0] = 1
x.T[1:3] += 1
x.reshape(-1)[3] = 2
x.reshape(4, 12)[1] = 0
x.ravel()[::5] = 9
x.T.reshape(-1, order="F")[3] = 2
im.transpose(2, 0, 1)[0] = 255
im.swapaxes(0, 1)[1, 2] = 7
x[:1].squeeze()[2] = 4
x.view("i4")[0] = 0
x.astype("f4", copy=False)[0] = 2
x.flat[3] = 7
x.flat[::7] = 0
x.flat = 2
z.real[0] = 5
z.imag = 0
z.real *= 2
np.transpose(x)[2] = 3
np.reshape(x, -1)[4] = 3
np.ravel(x)[5] = 3
np.moveaxis(im, -1, 0)[1] = 0
np.split(x, 2)[1][:] = 0
for part in np.array_split(x, 3): part += 1
np.flip(x, 0)[0] = 8
np.rot90(x)[0] = 8
np.expand_dims(v, 0)[0, 1] = 8
np.atleast_2d(v)[0, 2] = 8
np.einsum("ii->i", s)[:] = 0
for row in x: row -= row.min()
np.asarray(x)[0] = 5
np.copyto(x, a)
np.copyto(x[1:, ::2], np.asarray(x)[:-1, ::2])
np.copyto(dst=x, src=0, where=a > 0.5)
np.put(v, [0, 2], -1)
np.place(x, a > 0.5, [1, 2])
np.putmask(x, a > 0.5, 0)
np.fill_diagonal(s, 0)
np.put_along_axis(x, x.argmax(1)[:, None], 0, 1)
x[0, 0] = np.nan; np.nan_to_num(x, copy=False) is x
np.median(x, axis=0, overwrite_input=True)
np.percentile(v, 30, overwrite_input=True)
np.add(x, 1, out=x) is x
np.exp(a, x)
np.multiply(x, 2, out=x, where=a > 0.5)
np.add.at(v, k, 1)
np.add.reduce(a, 1, out=v)
np.clip(x, 0.2, 0.8, out=x) is x
x.clip(0.2, 0.8, x)
x.round(1, out=x)
np.mean(a, 0, out=x[0])
np.mean(a, 0, None, x[0])
np.std(a, axis=1, out=v)
np.var(a, axis=1, out=v)
np.median(a, axis=1, out=v)
np.nanmean(a, axis=1, out=v)
np.quantile(a, 0.3, axis=1, out=v)
a.mean(0, out=x[0])
a.std(1, out=v)
a.sum(1, out=v)
x.mean(1, out=v) is v
np.cumsum(x, 0, out=x)
np.argmax(a, 1, out=k)
np.dot(np.eye(5), np.ones((5, 5)), s)
np.matmul(s, s, out=s)
np.einsum("ij->i", a.astype("f8"), out=v)
np.take(a, k, axis=0, out=x)
a.take(np.arange(8)[::-1], axis=0, out=x)
np.concatenate([a[4:], a[:4]], out=x)
np.concatenate([a[4:], a[:4]], 0, x)
np.stack(list(a), out=x)
np.fft.fft(z, out=z)
rng.shuffle(x)
rng.shuffle(v)
rng.shuffle(im)
np.random.seed(0); np.random.shuffle(x)
rng.shuffle(x, axis=1)
rng.random(out=v)
x[:] = rng.normal(size=x.shape)
"""

NUMPY = """
np.array(x), np.asarray(x, "f8"), np.ascontiguousarray(x.T)
np.array([x[0], x[1]])
np.sum(x, 0), np.mean(x), np.std(x, axis=1), np.ptp(x)
np.median(x, 0), np.percentile(x, [10, 90]), np.average(x, 0, v)
np.nanmax(x), np.nansum(x, 1)
np.concatenate([x, a]), np.vstack((x, x)), np.hstack([v, k])
np.concatenate(x)
np.stack(collections.deque([x[0], x[3]]))
np.block([[s, s], [s, s]]), np.column_stack([v, k])
np.r_[v, k], np.c_[v, k]
np.where(x > 0.5, x, 0), np.where(k), np.argwhere(k)
np.unique(k, return_counts=True), np.bincount(k)
np.histogram(x, 4), np.digitize(v, [0.3, 0.6])
np.sort(x, 0), np.argsort(v), np.lexsort((v, k))
np.diff(v), np.gradient(x), np.trapezoid(v)
np.cov(x), np.corrcoef(x.T)
np.linalg.norm(x, axis=1), np.linalg.inv(s), np.linalg.det(s)
np.linalg.svd(x, full_matrices=False).S, np.linalg.lstsq(x, v)[0]
np.linalg.solve(s, v[:5])
np.einsum("ij,kj->ik", x, x), np.tensordot(x, x, 2), np.outer(v, k)
np.fft.rfft(v), np.fft.fft2(x)
np.convolve(v, [1, 1]), np.interp([0.5], np.arange(8), v), np.polyfit(v, k, 1)
np.zeros_like(x), np.ones_like(k, float), np.full_like(im, 3), np.empty_like(x).shape
np.allclose(x, a), np.array_equal(x, x), np.isclose(x, a), np.isnan(x).any()
np.testing.assert_allclose(x, x.copy()); np.testing.assert_array_equal(k, k)
np.pad(x, 1), np.tile(v, 2), np.roll(x, 1, 0), np.repeat(k, 2)
np.delete(x, 1, 0), np.insert(v, 1, 0), np.append(v, 1)
np.triu(s), np.diag(s), np.diag(v)
np.broadcast_to(v, (2, 8)), np.broadcast_arrays(x, v[:, None]), np.meshgrid(v, k)
np.lib.stride_tricks.sliding_window_view(v, 3).mean(1)
np.apply_along_axis(np.sum, 1, x), np.vectorize(round)(v)
np.isin(k, [1]), np.count_nonzero(k), np.setdiff1d(k, [0])
np.take_along_axis(x, x.argsort(1), 1)
np.result_type(x, k), np.iscomplexobj(z), np.isscalar(x), np.can_cast(k, "f8")
np.may_share_memory(x, x[1:]), np.shares_memory(x, a)
np.ma.masked_less(x, 0.5).mean(0).filled(0)
np.packbits(im), np.eye(3)[k]
np.save(name := folder / "out.npy", x); np.load(name)
np.savez(name := folder / "out.npz", x=x); np.load(name)["x"]
np.savetxt(name := folder / "out.txt", x); name.read_text()
np.array2string(x, precision=2)
list(np.ndenumerate(k)), [float(e) for e in np.nditer(v)]
np.frombuffer(x, "u1")
rng.permutation(x), rng.choice(v, 3), rng.normal(v)
rng.permutation(v)
"""

SCIPY = """
scipy.sparse.csr_array(x).toarray()
scipy.sparse.coo_matrix(x).toarray()
scipy.sparse.eye_array(8) @ x
x @ scipy.sparse.csr_array(a.T), (x * scipy.sparse.csr_array(a)).toarray()
scipy.sparse.csr_array((v, (np.arange(8), k))).toarray()
scipy.linalg.solve(s, v[:5]), scipy.linalg.svdvals(x)
scipy.linalg.expm(s), scipy.linalg.lu(s)
scipy.linalg.blas.sgemm(1, x, x.T)
scipy.fft.dct(x), scipy.fft.fft(z)
scipy.ndimage.gaussian_filter(x, 1), scipy.ndimage.zoom(im, (2, 2, 1))
scipy.ndimage.uniform_filter(a, 3, output=x)
scipy.ndimage.label(x > 0.5)
scipy.signal.convolve2d(x, s), scipy.signal.lfilter([1, 1], [1], v)
scipy.signal.detrend(v), scipy.signal.find_peaks(v)[0]
scipy.stats.zscore(x), scipy.stats.rankdata(v)
scipy.stats.pearsonr(v, k).statistic, scipy.stats.describe(x).mean
scipy.spatial.distance.cdist(x, x), scipy.spatial.KDTree(x).query(x[0])
scipy.special.softmax(x, 1), scipy.special.expit(x), scipy.special.logsumexp(x)
scipy.special.erf(x, out=x)
scipy.interpolate.CubicSpline(np.arange(8), v)(2.5)
scipy.optimize.nnls(s, v[:5])[0], scipy.optimize.linear_sum_assignment(s)
"""

SKLEARN = """
sklearn.preprocessing.normalize(x)
sklearn.preprocessing.normalize(x, copy=False)
sklearn.preprocessing.StandardScaler().fit_transform(x)
sklearn.preprocessing.StandardScaler(copy=False).fit_transform(x)
sklearn.preprocessing.minmax_scale(x, copy=False)
sklearn.preprocessing.OneHotEncoder().fit_transform(k.reshape(-1, 1)).toarray()
sklearn.preprocessing.LabelEncoder().fit_transform(k)
sklearn.linear_model.LinearRegression().fit(x, v).predict(x)
sklearn.linear_model.LogisticRegression().fit(x, k).score(x, k)
sklearn.linear_model.SGDClassifier(random_state=0).partial_fit(x[:4], k[:4], [0, 1, 2]).coef_
sklearn.decomposition.PCA(2).fit_transform(x)
sklearn.cluster.KMeans(2, random_state=0).fit(x).labels_
sklearn.decomposition.IncrementalPCA(2, batch_size=4).fit(x).components_
sklearn.neighbors.KNeighborsClassifier(1).fit(x, k).predict(x)
sklearn.tree.DecisionTreeClassifier(random_state=0).fit(x, k).predict(x)
sklearn.model_selection.train_test_split(x, k, random_state=0)
sklearn.model_selection.cross_val_score(sklearn.linear_model.Ridge(), x, v, cv=2)
sklearn.metrics.accuracy_score(k, k), sklearn.metrics.confusion_matrix(k, k)
sklearn.metrics.mean_squared_error(v, k), sklearn.metrics.pairwise.cosine_similarity(x)
sklearn.utils.shuffle(x, k, random_state=0)
"""

PANDAS = """
pd.DataFrame(x)
pd.DataFrame(x, columns=list("abcdef")).describe()
pd.DataFrame({"v": v, "k": k}).groupby("k").mean()
pd.DataFrame(x.T).corr()
pd.Series(v), pd.Series(v, index=k)
pd.Series(k).value_counts()
pd.Index(k), pd.Categorical(k).codes
pd.cut(v, 3).codes
pd.isna(x)
pd.unique(k)
f = pd.DataFrame(a); f["v"] = v; f
f = pd.DataFrame(x); f.iloc[0, 0] = 9; f
pd.DataFrame(a) + x
pd.Series(np.arange(8.0)) * v
v * pd.Series(np.arange(8.0))
x[:] = pd.DataFrame(a)
"""

DASK = """
da.from_array(x, chunks=3).sum(0).compute()
da.from_array(x, chunks=3).compute()
(da.from_array(x, chunks=4) @ da.from_array(x.T, chunks=4)).compute()
da.from_array(x, chunks=3).map_blocks(np.sqrt)[1:5].compute()
da.asarray(x).mean().compute()
(da.ones((8, 6), chunks=3) + x).compute()
np.asarray(x + da.ones((8, 6), chunks=3))
np.asarray(np.concatenate([x, da.ones((8, 6), chunks=3)]))
da.store(da.from_array(a, chunks=3), x)
x[:] = da.from_array(a, chunks=3)
dask.delayed(np.sum)(x).compute()
old = dask.base.tokenize(x); same = old == dask.base.tokenize(x); x[0] = 1; same, old == dask.base.tokenize(x)
"""  # noqa: E501

MATPLOTLIB = """
ax.plot(v)[0].get_xydata()
ax.plot(v, x)[2].get_xydata()
ax.imshow(x).get_array().data
ax.imshow(im).get_array().data
ax.hist(x.ravel())[0]
ax.hist(x)[0]
ax.scatter(x[:, 0], x[:, 1], c=k).get_offsets().data
[bar.get_height() for bar in ax.bar(np.arange(8), v)]
ax.pcolormesh(x).get_array().data
ax.contour(x).levels
ax.boxplot(x)["medians"][0].get_xydata()
ax.errorbar(np.arange(8), v, yerr=v)[0].get_xydata()
"""

TORCH = """
default_collate([x[0], x[1]])
default_collate([(im[i], k[i]) for i in range(3)])
default_collate([{"row": x[i, ::2]} for i in range(3)])
list(torch.utils.data.DataLoader(x, batch_size=3))
torch.tensor(x)
torch.as_tensor(x)
torch.as_tensor(x).mul_(2)
torch.from_numpy(x)
torch.from_numpy(x[:2].copy())
torch.from_numpy(x[2:6].astype(np.int64))
torch.from_numpy(np.asarray(x)).add_(1)
torch.from_dlpack(x)
x[:] = torch.ones(8, 6)
"""

GROUPS = (ATTRIBUTES, METHODS, WRITES, NUMPY, SCIPY, SKLEARN, PANDAS, DASK, MATPLOTLIB, TORCH)
EXPRESSIONS = [line for group in GROUPS for line in group.strip().splitlines()]
